"""Sampling parameters from the model's generation_config.json."""

import json
from dataclasses import replace

import pytest

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.sampling_defaults import SamplingDefaults
from sharpserve.engine.startup import build_engine
from sharpserve.errors import StartupError
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tiny_models import save_tiny_model

DEFAULTS = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}


@pytest.mark.slow
def test_generation_config_is_read_at_start_up(tmp_path):
    model, path = save_tiny_model("gpt2", tmp_path), tmp_path / "generation_config.json"
    path.write_text(json.dumps(DEFAULTS | {"do_sample": True, "min_p": None}))
    engine = build_engine(EngineConfig(model=model, profile_dir=str(tmp_path), kv_cache_tokens=256))
    assert engine.model.sampling_defaults.model_dump() == DEFAULTS | {"min_p": 0}
    path.write_text('{"top_p": 2}')
    with pytest.raises(StartupError, match="top_p"):
        Checkpoint(EngineConfig(model=model))
    path.unlink()
    assert Checkpoint(EngineConfig(model=model)).generation_settings.sampling_defaults == SamplingDefaults()


def test_the_models_sampling_defaults_apply_unless_the_request_sets_a_value(start_server, tokenizer):
    engine = ScriptedEngine(tokenizer)
    engine.model = replace(engine.model, sampling_defaults=SamplingDefaults(**DEFAULTS))
    client = start_server(engine=engine)
    neutral = SamplingDefaults().model_dump()
    for fields, expected in (({"top_k": None}, DEFAULTS), (neutral, neutral)):
        for send in (client.create_chat, client.create_completion, client.create_response):
            response = send("Hi", **fields)
            assert {name: getattr(engine.requests[-1].sampling, name) for name in DEFAULTS} == expected
        assert (response.temperature, response.top_p) == (expected["temperature"], expected["top_p"])
