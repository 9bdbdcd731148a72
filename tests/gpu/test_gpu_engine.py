"""The whole engine on a GPU: its outputs, host synchronizations, CUDA graphs and fallbacks."""

import os
import re
import warnings
from contextlib import contextmanager
from functools import cache
from unittest.mock import Mock

import pytest
import torch

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.engine.backends import validation
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.transfers import Download
from sharpserve.errors import StartupError
from tests.support.attention import (
    HEADS,
    assert_output_attention_matches_transformers,
    assert_weights_match_transformers,
)
from tests.support.engines import (
    add_random_detector,
    add_random_grounding_detector,
    add_random_steering,
    build_random_prompt,
    restart_engine,
    run_request,
    run_until_idle,
    submit_request,
)
from tests.support.exactness import METHODS, ReferenceChecker
from tests.support.grounding import assert_projections_match_reference
from tests.support.tiny_models import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

HAS_GPU = torch.cuda.is_available()
TRITON_FAMILIES = [family for family in FAMILIES if family != "gemma4_text"]  # Its heads differ by layer.
FUSED_FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}
ACTIVATION, NDAD = METHODS[1:3]


@pytest.fixture(autouse=True)
def _shorten_validation(request, monkeypatch):
    """The interpreter runs one program per row, so only gpt_oss, which isn't fused, keeps all positions."""
    if not HAS_GPU and "gpt_oss" not in request.node.name:
        monkeypatch.setattr(validation, "_PREFILL_RANGES", ((0, 10), (10, 21)))
        monkeypatch.setattr(validation, "_DECODE_RANGES", ((21, 22),))


@pytest.fixture(scope="session")
def engine_for(start_engine):
    """Graphs are captured for up to `max_num_seqs`, and each capture takes the interpreter a while."""
    return cache(lambda family: add_random_steering(add_random_detector(start_engine(family))))


@contextmanager
def record_synchronizations():
    synchronizations = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield synchronizations
        finally:
            torch.cuda.set_sync_debug_mode(0)
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            synchronizations.append(f"{warning.filename}:{warning.lineno}")


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_synchronizations_are_recorded(device):
    values = torch.ones(3, device=device)
    with record_synchronizations() as synchronizations:
        values.nonzero().tolist()
    assert len(synchronizations) == 2


@pytest.mark.parametrize(
    "family", TRITON_FAMILIES if HAS_GPU or os.getenv("ALL_FAMILIES") else ["qwen2", "gpt_oss"]
)
def test_a_family_selects_its_backend_and_matches_the_reference(start_engine, family):
    engine = start_engine(family)
    assert engine.loaded_model.backend.name == ("triton-fused" if family in FUSED_FAMILIES else "triton")
    outputs = [
        (submit_request(engine, build_random_prompt(62), settings, logprobs=3, max_tokens=4), settings)
        for settings in (ACTIVATION, NDAD)
    ]
    run_until_idle(engine)
    for output, settings in outputs:
        ReferenceChecker(engine).check_output(output, settings)


def test_long_rope_switches_its_factors_inside_cuda_graphs(start_engine):
    rope = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [4.0] * 8}
    overrides = {"rope_parameters": rope, "original_max_position_embeddings": 16}
    engine = start_engine("phi3", hf_overrides=overrides)
    assert engine.loaded_model.backend.graphs
    checker = ReferenceChecker(engine)
    checker.reference.model = Checkpoint(
        EngineConfig(model=engine.model.name, device="cpu", hf_overrides=overrides)
    ).load_hf_model()
    outputs = [
        submit_request(engine, build_random_prompt(length), logprobs=3, max_tokens=3) for length in (15, 18)
    ]
    run_until_idle(engine)
    for output in outputs:
        checker.check_output(output, {"method": "plain"})


def test_a_step_has_one_download_and_no_other_synchronization(engine_for, monkeypatch):
    engine = add_random_grounding_detector(engine_for("qwen3"))
    engine, outputs = restart_engine(engine, speculative_rows=0), []
    samplings = [
        {},
        {"temperature": 0.8, "top_p": 0.9, "logprobs": 2},
        {"temperature": 1, "top_k": 5, "min_p": 0.1, "logprobs": 1},
        {"logprobs": 3},
    ]
    for index, settings in enumerate(METHODS):
        sampling = samplings[index % len(samplings)]
        output = submit_request(engine, build_random_prompt(14, index), settings, max_tokens=3, **sampling)
        outputs.append((output, settings))
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {7: 100}, "min_tokens": 2}
    constrained = submit_request(engine, build_random_prompt(14), ACTIVATION, max_tokens=3, **penalties)
    prompt = build_random_prompt(9)
    scored = submit_request(engine, prompt, NDAD, max_tokens=0, request={"logprob_start_len": 1})
    fields = {"confidence": True, "grounding": True}
    with_confidence = submit_request(engine, prompt, max_tokens=3, request=fields)
    reranked = submit_request(engine, prompt, {"method": "rerank", "branch_below": 1.0}, max_tokens=3)
    downloads = Mock(wraps=Download)
    monkeypatch.setattr("sharpserve.engine.execution.results.Download", downloads)

    with record_synchronizations() as synchronizations:
        for _ in engine.run_steps():
            assert downloads.call_count <= 1
            downloads.reset_mock()
    assert synchronizations == []
    assert 0 < with_confidence.finished.confidence.score < 1
    assert_projections_match_reference(engine, with_confidence)
    assert_output_attention_matches_transformers(engine, with_confidence)
    assert len(reranked.token_ids) == 3
    assert (constrained.token_ids, len(scored.prompt_logprobs)) == ([7] * 3, 8)
    checker = ReferenceChecker(engine)
    for output, settings in outputs:
        checker.check_output(output, settings)


def test_attention_weights_with_and_without_a_graph(engine_for, monkeypatch):
    engine = engine_for("qwen3")
    backend = engine.loaded_model.backend
    monkeypatch.setattr(backend, "max_graph_rows", 4)
    for attention_layers in ((), {layer for layer, _ in HEADS}):
        backend.allocate_kv_cache(8, attention_layers)
        backend.graphs.replay = Mock(wraps=backend.graphs.replay)
        assert_weights_match_transformers(engine)
        assert backend.graphs.replay.called == bool(attention_layers)


def test_padded_graphs_run_no_python_and_touch_no_other_page(engine_for, monkeypatch):
    engine = restart_engine(engine_for("qwen3"), speculative_rows=0)
    outputs = [
        submit_request(engine, build_random_prompt(length, length), ACTIVATION, logprobs=2, max_tokens=3)
        for length in (3, 31, 9)
    ]
    engine.step()
    first_unused_page = engine.get_stats().kv_pages_used + 1  # One output starts a new page.
    slots = slice(first_unused_page * PAGE_TOKENS, engine.page_pool.size * PAGE_TOKENS)
    with torch.inference_mode():
        unused_slots = [tensor[slots].fill_(7) for tensor in engine.loaded_model.backend._kv_cache[0]]
    monkeypatch.setattr(engine.loaded_model.backend, "_forward_fn", None)
    run_until_idle(engine)
    assert all((tensor == 7).all() for tensor in unused_slots)
    for output in outputs:
        ReferenceChecker(engine).check_output(output, ACTIVATION)


def test_the_caches_are_on_the_gpu_and_serve_a_repeated_prompt(engine_for, device):
    engine = restart_engine(engine_for("qwen3"))
    first, repeat = (run_request(engine, build_random_prompt(40), ACTIVATION, max_tokens=2) for _ in range(2))
    assert repeat.token_ids == first.token_ids
    assert (repeat.stats.cached_tokens, repeat.stats.entropy_positions) == (39, 0)
    assert engine.run_idle_task()
    assert {entry.sums.device for entry in engine.entropy_cache._entries.values()} == {device}


def test_confidence_equals_that_of_the_cpu(engine_for, start_engine):
    engines = (
        restart_engine(engine_for("qwen3")),
        add_random_detector(start_engine("qwen3", device="cpu", kernels=False)),
    )
    actual, expected = (
        run_request(engine, [1, 2, 3], max_tokens=3, request={"confidence": True}) for engine in engines
    )
    assert actual.finished.confidence.score == pytest.approx(expected.finished.confidence.score, abs=1e-4)
    for token, expected_token in zip(actual.tokens, expected.tokens, strict=True):
        assert tuple(token.token_stats) == pytest.approx(tuple(expected_token.token_stats), abs=1e-3)


@pytest.mark.skipif(not HAS_GPU, reason="It is too long for Triton's interpreter.")
@pytest.mark.parametrize("settings", METHODS, ids=lambda settings: settings["method"])
def test_draft_tokens_and_preemption_change_no_output(engine_for, settings):
    def run_requests(**engine_settings):
        engine = restart_engine(engine_for("qwen3"), **engine_settings)
        sampling = {"max_tokens": 60, "logit_bias": {5: 20, 6: 20}}
        outputs = [
            submit_request(engine, build_random_prompt(50, seed), settings, **sampling) for seed in (0, 1)
        ]
        step_count = run_until_idle(engine)
        return [output.token_ids for output in outputs], step_count, outputs[1].stats.preemptions

    expected, step_count, _ = run_requests(speculative_rows=0, overlap_scheduling=False)
    drafted, drafted_step_count, _ = run_requests(speculative_rows=16)
    page_count = 12 if settings["method"] in ("ndad", "context") else 6
    preempted, _, preemption_count = run_requests(page_count=page_count)
    assert drafted == preempted == expected
    assert drafted_step_count < step_count
    assert preemption_count > 0


@pytest.mark.skipif(not HAS_GPU, reason="Triton's interpreter has no bfloat16.")
def test_every_method_is_close_to_the_reference_in_bfloat16(start_engine):
    engine = add_random_steering(start_engine("qwen3", dtype="bfloat16", max_num_seqs=8))
    assert engine.loaded_model.backend.graphs
    prompt, checker = build_random_prompt(70), ReferenceChecker(engine)
    outputs = [
        submit_request(engine, prompt, settings, logprobs=0, max_tokens=15, request={"confidence": True})
        for settings in METHODS
    ]
    run_until_idle(engine)
    for output, settings in zip(outputs, METHODS, strict=True):
        errors = []
        for index, token in enumerate(output.tokens):
            expected = checker.compute_expected_logprobs(
                prompt + output.token_ids[:index], len(prompt), settings
            )
            errors.append(expected[token.id] - token.logprobs.logprob)
        assert torch.stack(errors).abs().median() < 0.03, settings
        assert 0 < output.finished.confidence.score < 1


@pytest.mark.skipif(not HAS_GPU, reason="It needs a real allocator.")
def test_a_failed_allocation_fails_one_request(engine_for, monkeypatch, device):
    engine = restart_engine(engine_for("qwen3"))
    small, large = (
        submit_request(engine, build_random_prompt(length), ACTIVATION, logprobs=2) for length in (9, 200)
    )
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(
            engine.loaded_model.backend, "forward", lambda batch, states: torch.empty(2**40, device=device)
        )
        engine.step()
    run_until_idle(engine)
    assert large.finished.reason == "error"
    ReferenceChecker(engine).check_output(small, ACTIVATION)


@pytest.mark.skipif(not HAS_GPU, reason="Triton's interpreter has no bfloat16.")
@pytest.mark.parametrize("family", TRITON_FAMILIES)
def test_bfloat16_passes_validation(start_engine, family):
    engine = start_engine(family, dtype="bfloat16")
    assert engine.loaded_model.backend.name != "torch"
    assert run_request(engine, build_random_prompt(40), NDAD).finished.reason == "length"


class TestFallbacks:
    def test_an_incorrect_fused_kernel_falls_back_to_triton_attention(
        self, start_engine, monkeypatch, caplog
    ):
        monkeypatch.setattr(
            "sharpserve.engine.backends.cuda.kernels.pointwise.apply_swiglu",
            lambda gate_up: gate_up.chunk(2, 1)[0],
        )
        assert start_engine("qwen3").loaded_model.backend.name == "triton"
        [warning] = get_warnings(caplog)
        assert "triton-fused backend is disabled" in warning
        assert "above the tolerance" in warning

    def test_a_compile_error_falls_back_to_torch(self, start_engine, monkeypatch, caplog):
        monkeypatch.setattr(
            "sharpserve.engine.backends.cuda.kernels.attention.attend", lambda *arguments, **options: 1 / 0
        )
        engine = start_engine("qwen3")
        assert engine.loaded_model.backend.name == "torch"
        assert re.search(r"triton backend is disabled.*ZeroDivisionError", get_warnings(caplog)[-1])
        output = run_request(engine, build_random_prompt(40), NDAD, logprobs=2)
        ReferenceChecker(engine).check_output(output, NDAD)

    def test_a_graph_that_replays_stale_inputs_fails_validation(self, start_engine, monkeypatch, caplog):
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
        assert start_engine("gpt2").loaded_model.backend.name == "torch"
        assert "above the tolerance" in get_warnings(caplog)[0]

    def test_a_model_that_synchronizes_runs_without_graphs(self, start_engine, monkeypatch, caplog):
        monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, hidden: hidden * bool(hidden.any()))
        engine = start_engine("gpt2")
        assert (engine.loaded_model.backend.name, engine.loaded_model.backend.graphs) == ("triton", None)
        [warning] = get_warnings(caplog)
        assert "CUDA graphs are disabled" in warning
        output = run_request(engine, build_random_prompt(9), max_tokens=2, logprobs=2)
        ReferenceChecker(engine).check_output(output, METHODS[0])


class TestMemory:
    def set_usable_memory(self, monkeypatch, usable_bytes):
        """At the default utilization. The total is a real GPU's, since transformers relies on that."""
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**9 + usable_bytes, 10**10))

    @pytest.mark.parametrize(("utilization", "megabytes"), [(0.9, 12), (0.899, 2)])
    def test_the_kv_cache_fills_the_gpu_memory_utilization(
        self, start_engine, monkeypatch, utilization, megabytes
    ):
        self.set_usable_memory(monkeypatch, 13 * 10**6)
        settings = {
            "kernels": False,
            "kv_cache_tokens": None,
            "max_num_seqs": 64,
            "entropy_cache_bytes": 10**6,
        }
        engine = start_engine("qwen2", gpu_memory_utilization=utilization, **settings)
        token_bytes = 4 * (2 * 2 * 16 + 64)  # A key and a value in each of 2 layers, and a hidden state.
        assert engine.page_pool.size == megabytes * 10**6 // (PAGE_TOKENS * token_bytes)

    def test_a_model_that_fits_on_no_gpu_is_rejected(self, start_engine, monkeypatch):
        self.set_usable_memory(monkeypatch, 10**5)
        with pytest.raises(StartupError, match="GB for its weights"):
            start_engine("qwen2")

    def test_a_kv_cache_that_does_not_fit_is_a_startup_error(self, start_engine, monkeypatch):
        monkeypatch.setattr("sharpserve.engine.startup.Engine", Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(StartupError, match="Lower --gpu-memory-utilization"):
            start_engine("qwen2", kernels=False)

    @pytest.mark.skipif(torch.cuda.device_count() == 1, reason="It needs two GPUs, or none.")
    @pytest.mark.parametrize(("family", "backend_name"), [("mistral", "triton-fused"), ("gemma2", "triton")])
    def test_a_large_model_is_distributed_over_gpus(self, start_engine, monkeypatch, family, backend_name):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        self.set_usable_memory(monkeypatch, 630_000)
        engine = start_engine(family, num_layers=4, entropy_cache_bytes=0, kv_cache_tokens=128)
        assert {device.index for device in engine.loaded_model.backend.layer_devices} == {0, 1}
        assert engine.loaded_model.backend.name == backend_name
        for _ in range(2):  # The second time copies a page.
            output = run_request(engine, build_random_prompt(9), NDAD, max_tokens=2, logprobs=2)
            ReferenceChecker(engine).check_output(output, NDAD)
