"""Each kernel against the torch code that it replaces, on this processor and as built for others."""

import os
import subprocess
import sys

import pytest
import torch

from sharpserve.decoding.intervention import HeadIntervention
from sharpserve.decoding.ops.alignment import compute_layer_sums
from sharpserve.decoding.ops.entropy import accumulate_entropy_sums, compute_entropy_vector
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.cpu.kernels import are_kernels_available
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.model.lm_head import LMHead, LMHeadWeights
from tests.support.engines import build_random_prompt, run_request

if not are_kernels_available():
    pytest.skip("The CPU kernels don't support this processor.", allow_module_level=True)

from sharpserve.engine.backends.cpu.kernels import formats, linear, quantization, reductions
from sharpserve.engine.backends.cpu.kernels.linear import CenteredLinear, PackedLinear
from tests.engine.backends.int8_digest import compute_int8_digest

pytestmark = pytest.mark.slow  # The first import compiles the kernels.


def compute_relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.usefixtures("_set_thread_count")
@pytest.mark.parametrize("weight_format", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("stream_count", [1, 4, 16])
def test_matmul_matches_torch_at_every_row_count(weight_format, stream_count, monkeypatch):
    monkeypatch.setattr(linear, "STREAM_COUNT", stream_count)
    torch.manual_seed(0)
    tolerances = {"float32": 1e-5, "bfloat16": 5e-3 if formats.HAS_BFLOAT16_DOT else 1e-5, "int8": 0.02}
    for input_size, output_size in (32, 1 + 32), (96, 2100), (4160, 64):
        weight = torch.randn(output_size, input_size).to(
            torch.float32 if weight_format == "float32" else torch.bfloat16
        )
        bias = torch.randn(output_size)
        packed = PackedLinear(weight, bias, quantize=weight_format == "int8")
        stored = packed.gather_weight_rows(torch.arange(output_size))
        assert compute_relative_error(stored, weight.float()) <= (0.015 if weight_format == "int8" else 0)
        for rows in (*range(1, 14), 25, 95, 97, 250, 400):
            source = torch.randn(rows, input_size)
            assert (
                compute_relative_error(packed(source), source @ stored.T + bias) < tolerances[weight_format]
            )


@pytest.mark.usefixtures("_set_thread_count")
@pytest.mark.parametrize("quantize", [False, True])
def test_a_row_of_a_matmul_does_not_depend_on_its_batch(quantize):
    torch.manual_seed(0)
    packed, source = PackedLinear(torch.randn(70, 4160), quantize=quantize), torch.randn(130, 4160)
    expected = packed(source)
    for rows in 1, 2, 5, 16, 70:
        assert torch.equal(packed(source[-rows:]), expected[-rows:])


def test_int8_matmul_does_not_overflow_on_aligned_rows():
    """Each row is multiplied by itself and by its negation, where the bounds on the sums are tight."""
    torch.manual_seed(0)
    rotated = [torch.randn(64, 32) * (torch.rand(64, 32) < density) for density in (0.05, 0.2, 1)]
    rotated += [torch.randn(64, 32).sign(), torch.ones(32, 32).tril(), torch.eye(32)]
    rows = torch.cat(rotated) @ quantization.HADAMARD
    rows = torch.cat([rows, -rows]).repeat(1, 8)
    rows = rows[rows.any(1)]
    norms = rows.norm(dim=1)
    errors = PackedLinear(rows, quantize=True)(rows) - rows @ rows.T
    assert (errors.abs() / norms / norms[:, None]).max() < 0.03


def test_an_outlier_costs_int8_matmul_no_precision_outside_its_block():
    torch.manual_seed(0)
    weight, source = torch.randn(64, 256), torch.randn(3, 256)
    weight[:, 32:64], source[:, 40] = 0, 1e5
    assert compute_relative_error(PackedLinear(weight, quantize=True)(source), source @ weight.T) < 0.02


def test_int8_matmul_propagates_zeros_and_non_finite_inputs_by_row():
    source = torch.zeros(4, 64)
    source[1, 0], source[2, 35], source[3, 7] = torch.nan, torch.nan, torch.inf
    actual = PackedLinear(torch.ones(32, 64), quantize=True)(source)
    assert not actual[0].any()
    assert not actual[1:].isfinite().any()


def test_a_centered_projection_stays_precise_with_a_large_mean_row():
    torch.manual_seed(0)
    weight, source = torch.randn(100, 64) + 30 * torch.randn(64), torch.randn(5, 64)
    centered = CenteredLinear(weight, None)
    assert compute_relative_error(centered.gather_weight_rows(torch.arange(100)), weight) < 1e-3
    assert (centered(source) - source @ weight.T).abs().max() < 0.4


@pytest.mark.usefixtures("_set_thread_count")
@pytest.mark.parametrize("vocab_size", [5, 512, 2100])
def test_entropy_sums_accumulated_in_chunks_match_torch(vocab_size):
    torch.manual_seed(0)
    projection = PackedLinear(torch.randn(vocab_size, 32))
    logits = projection(torch.randn(50, 32) * torch.logspace(-1, 1.5, 50)[:, None])
    sums = None
    for chunk in logits.split([1, 30, 1, 18]):
        sums = reductions.accumulate_entropy_sums(sums, chunk)
    expected = accumulate_entropy_sums(None, logits.clone())
    assert torch.equal(sums[0], expected[0])
    torch.testing.assert_close(
        compute_entropy_vector(sums), compute_entropy_vector(expected), atol=1e-5, rtol=0
    )


@pytest.mark.usefixtures("_set_thread_count")
@pytest.mark.parametrize("vocab_size", [5, 512, 2100])
def test_logsumexp_and_entropy_match_torch(vocab_size):
    torch.manual_seed(0)
    projection = PackedLinear(torch.randn(vocab_size, 32))
    logits = projection(torch.randn(7, 32) * torch.logspace(-1, 1, 7)[:, None])
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    reference = LMHead(LMHeadWeights(torch.ones(1, 1), None, torch.nn.Identity(), 1))
    for owner, rows in (reductions, logits), (reductions, logits.contiguous()), (reference, logits):
        actual = owner.compute_logsumexp_and_entropy(rows)
        torch.testing.assert_close(actual, torch.stack([logits.logsumexp(1), entropy], 1), atol=1e-4, rtol=0)


@pytest.mark.usefixtures("_set_thread_count")
@pytest.mark.parametrize("vocab_size", [5, 512, 2100])
def test_layer_sums_match_torch(vocab_size):
    torch.manual_seed(0)
    projection = PackedLinear(torch.randn(vocab_size, 32))
    layers, last = (
        projection(torch.randn(2, 5, 32) * torch.logspace(-1, 1, 5)[:, None]),
        projection(torch.randn(2, 32)),
    )
    torch.testing.assert_close(
        reductions.compute_layer_sums(layers, last), compute_layer_sums(layers, last), atol=1e-3, rtol=1e-4
    )


def compute_hidden_states(engine):
    """Every layer's states in a second step: decode, prefill, contrast and steered chunks."""
    architecture, backend = engine.loaded_model.architecture, engine.loaded_model.backend
    gates = torch.ones(architecture.num_layers, architecture.num_heads)
    shifts = torch.randn(*gates.shape, architecture.head_dim, generator=torch.Generator().manual_seed(0))
    mask, steering = HeadIntervention(gates.clone()), HeadIntervention(gates, shifts, 50)
    mask.gates[1, 2] = 0
    tokens = build_random_prompt(100)

    def build_chunks(start, stop, first_start, first_stop):
        base = TokenChunk(tokens[start:stop], start, [7, 2, 9, 0])
        contrast = TokenChunk(base.tokens, start, [1, 3, 4, 5], mask, base)
        return [
            TokenChunk(tokens[first_start:first_stop], first_start, [12, 11, 10]),
            base,
            TokenChunk(base.tokens, start, [6, 8, 13, 14], steering),
            contrast,
        ]

    states = HiddenStates(range(architecture.num_layers + 1))
    with torch.inference_mode():
        backend.forward(ForwardBatch(build_chunks(0, 45, 0, 64)), states)
        backend.forward(ForwardBatch(build_chunks(45, 100, 64, 65)), states)
    return torch.stack(list(states.all_rows.values()))


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text", "phi4_mini", "olmo2", "granite"],
)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 1e-4), ({"dtype": "bfloat16"}, 0.1), ({"quantization": "int8"}, 0.2)],
    ids=str,
)
def test_fused_layers_match_the_reference_backend(engine_for, family, settings, tolerance):
    fused, reference = engine_for(family, **settings), engine_for(family, kernels=False)
    assert (fused.loaded_model.backend.name, reference.loaded_model.backend.name) == ("fused", "torch")
    assert compute_relative_error(compute_hidden_states(fused), compute_hidden_states(reference)) < tolerance


def test_int8_on_the_linear_backend_matches_the_reference_backend(engine_for):
    quantized, reference = engine_for("cohere", quantization="int8"), engine_for("cohere", kernels=False)
    assert quantized.loaded_model.backend.name == "linear"
    error = compute_relative_error(compute_hidden_states(quantized), compute_hidden_states(reference))
    assert 1e-3 < error < 0.2


def test_nans_in_a_reused_page_do_not_affect_the_output(engine_for):
    engine = engine_for("mistral", dtype="bfloat16")
    expected = run_request(engine, build_random_prompt(5)).token_ids
    engine = engine_for("mistral", dtype="bfloat16")
    with torch.inference_mode():
        engine.loaded_model.backend._kv_cache.fill_(torch.nan)
    assert run_request(engine, build_random_prompt(5)).token_ids == expected


AVX512 = "+avx512f,+avx512bw,+avx512dq,+avx512vl"
AVX512_BFLOAT16_VNNI = f"{AVX512},+avx512bf16,+avx512vnni"
EMULATION_MODULE = "tests.engine.backends.emulated_dot"
PYTEST_ARGUMENTS = ("-m", "pytest", "-q", __file__, "-k", "matmul or (fused_layers and mistral)")


def run_with_cpu_features(features, cache_directory, *arguments, emulate=False):
    """Runs Python with the kernels built for `features`, and returns its stdout."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory)}
    if emulate:
        environment["EMULATED_CPU_FEATURES"] = features
    else:
        environment |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(formats.LANES == 8, reason="The other tests already run the AVX2 kernels.")
def test_the_avx2_kernels_pass(tmp_path):
    assert " passed" in run_with_cpu_features("+avx2,+fma", tmp_path, *PYTEST_ARGUMENTS)


@pytest.mark.skipif(formats.LANES < 16 or formats.HAS_BFLOAT16_DOT, reason="It needs AVX-512 without BF16.")
def test_the_bfloat16_kernels_pass_with_an_emulated_dot_product(tmp_path):
    arguments = (*PYTEST_ARGUMENTS, "-p", EMULATION_MODULE)
    assert " passed" in run_with_cpu_features(AVX512_BFLOAT16_VNNI, tmp_path, *arguments, emulate=True)


def test_int8_products_are_identical_with_and_without_vnni(tmp_path):
    script = (
        f"import {EMULATION_MODULE}\n"
        "from tests.engine.backends.int8_digest import compute_int8_digest\n"
        "print(compute_int8_digest())"
    )
    features = AVX512 if formats.HAS_VNNI else f"{AVX512},+avx512vnni"
    digest = run_with_cpu_features(features, tmp_path, "-c", script, emulate=True)
    assert digest.strip() == compute_int8_digest()


def test_the_bfloat16_and_vnni_dot_products_compile(tmp_path):
    script = (
        "from sharpserve.engine.backends.cpu.kernels import runtime, tile\n"
        "print(runtime._machine_code[0]._library.get_asm_str())"
    )
    assembly = run_with_cpu_features(AVX512_BFLOAT16_VNNI, tmp_path, "-c", script)
    assert "vdpbf16ps" in assembly
    assert "vpdpbusd" in assembly
