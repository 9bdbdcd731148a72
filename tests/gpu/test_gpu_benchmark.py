"""The GPU benchmark's limits depend on these counts."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import gpu
from benchmarks.random_model import LLAMA_3_8B

pytestmark = pytest.mark.gpu


def test_the_limits_count_llama_3s_weights():
    config = LlamaConfig(**LLAMA_3_8B)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert model.num_parameters() == 8_030_261_248
    weight_count = sum(
        module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear)
    )
    assert gpu.count_step_bytes(config, 192) == 2 * weight_count + 192 * 2**17
    assert gpu.count_prefill_flops(config, 2048) == 2048 * (2 * weight_count + 32 * 4 * 4096 * 1024)
