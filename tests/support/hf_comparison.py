"""Compares an engine with the forward pass of any transformers or PEFT model."""

import torch

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.startup import Profile, build_engine
from tests.support.engines import build_random_prompt, restart_engine, run_until_idle, submit_request
from tests.support.exactness import assert_logprobs_close


def build_unprofiled_engine(directory, **settings) -> Engine:
    """It ignores any stored profile."""
    config = EngineConfig(model=str(directory), device="cpu", kv_cache_tokens=2048, **settings)
    return build_engine(config, Profile(config.model, Checkpoint(config).fingerprint, {}))


@torch.inference_mode()
def assert_engine_matches(engine, hf_model):
    """Runs a batch whose prompts are chunked, in a KV cache that is small enough to preempt a request."""
    engine = restart_engine(engine, page_count=4, max_num_batched_tokens=16)
    prompts = [build_random_prompt(length, seed=length) for length in (60, 61)]
    outputs = [submit_request(engine, prompt, max_tokens=12, logprobs=3) for prompt in prompts]
    run_until_idle(engine)
    assert any(output.stats.preemptions for output in outputs)
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = hf_model(input_ids=torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        for token, expected in zip(output.tokens, logits.log_softmax(1), strict=True):
            assert_logprobs_close(token.id, token.logprobs, expected)
