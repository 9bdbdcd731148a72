"""These tests run on a real GPU if there is one, and otherwise on a simulated one."""

import gc
from contextlib import nullcontext
from functools import cache

import pytest
import torch

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.startup import build_engine
from tests.support.engines import add_random_head_scores
from tests.support.tiny_models import FAMILIES, save_tiny_model


@pytest.fixture(scope="session")
def use_cuda():
    if torch.cuda.is_available():
        return nullcontext
    pytest.importorskip("triton")
    from tests.gpu.simulation import Simulation

    return Simulation().activate


@pytest.fixture(autouse=True)
def device(use_cuda):
    with use_cuda():
        gc.collect()  # An earlier test's graphs must not be destroyed in the middle of a capture.
        yield torch.device("cuda", 0)


@pytest.fixture(scope="session")
def start_engine(tmp_path_factory):
    """Builds an engine for a family of tiny models. They are very small: the interpreter is slow."""
    profile_directory = str(tmp_path_factory.mktemp("profiles"))

    @cache
    def save_model(family, num_layers):
        overrides = {"num_hidden_layers": num_layers, "head_dim": 16, "vocab_size": 300}
        if layer_types := FAMILIES[family].get("layer_types"):
            overrides["layer_types"] = layer_types[:num_layers]
        return save_tiny_model(family, tmp_path_factory.mktemp(family), **overrides)

    def build(family, num_layers=2, **settings):
        settings = {"dtype": "float32", "kv_cache_tokens": 1024, "max_num_seqs": 2} | settings
        model = save_model(family, num_layers)
        config = EngineConfig(model=model, profile_dir=profile_directory, **settings)
        return add_random_head_scores(build_engine(config))

    return build
