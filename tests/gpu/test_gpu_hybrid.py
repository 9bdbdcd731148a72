"""A model with recurrent layers on a GPU, where it takes the `torch` backend with overlapped scheduling."""

import pytest
from transformers import AutoModelForCausalLM

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.startup import Profile, build_engine
from tests.support.hf_comparison import assert_engine_matches
from tests.support.hybrid_models import save_hybrid_model

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_a_hybrid_model_matches_transformers(tmp_path, device, family):
    directory = save_hybrid_model(family, tmp_path)
    config = EngineConfig(model=directory, device=str(device), kv_cache_tokens=1024, max_num_seqs=2)
    engine = build_engine(config, Profile(directory, Checkpoint(config).fingerprint, {}))
    backend = engine.loaded_model.backend
    assert (backend.name, list(backend.state_cache.slot_bytes)) == ("torch", [device])
    assert_engine_matches(engine, AutoModelForCausalLM.from_pretrained(directory))
