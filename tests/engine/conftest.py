from functools import cache

import pytest
import torch

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.startup import build_engine
from tests.support.engines import add_random_head_scores, restart_engine
from tests.support.tiny_models import SMOLLM, save_tiny_model


@pytest.fixture(scope="session")
def engine_for(tmp_path_factory):
    """Returns a float32 engine with empty caches for a family of tiny models, or for "smollm"."""
    profile_directory = str(tmp_path_factory.mktemp("profiles"))

    @cache
    def get_model_name(family):
        return SMOLLM if family == "smollm" else save_tiny_model(family, tmp_path_factory.mktemp(family))

    @cache
    def load_engine(config_json):
        return add_random_head_scores(build_engine(EngineConfig.model_validate_json(config_json)))

    def get_engine(family, **settings):
        settings = {"dtype": "float32", "device": "cpu", "kv_cache_tokens": 8192} | settings
        config = EngineConfig(model=get_model_name(family), profile_dir=profile_directory, **settings)
        return restart_engine(load_engine(config.model_dump_json()))

    return get_engine


@pytest.fixture
def engine(engine_for):
    return engine_for("mistral")


@pytest.fixture(params=[1, 3])
def _set_thread_count(request):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(previous_count)
