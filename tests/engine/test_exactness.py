"""Every method against the reference implementation, under every scheduling condition."""

from functools import cache
from typing import NamedTuple

import pytest
import torch

from sharpserve.engine.core import Engine
from tests.support.engines import (
    add_random_steering,
    build_random_prompt,
    restart_engine,
    run_request,
    run_steps,
    run_until_idle,
    submit_request,
)
from tests.support.exactness import (
    METHODS,
    TOLERANCE,
    ReferenceChecker,
    assert_logprobs_close,
    build_reference_settings,
)
from tests.support.tiny_models import FAMILIES

pytestmark = pytest.mark.slow

# These use all code that depends on the model family. The other methods run on one model for each backend.
CORE_METHODS = METHODS[:3]
# Each model is a family and the value of `kernels`.
BACKEND_MODELS = [("qwen3", True), ("gemma2", True), ("mistral", False)]
TINY_MODELS = [*((family, True) for family in FAMILIES), ("llama", False), ("mistral", False)]
ALL_MODELS = [("smollm", True), *TINY_MODELS]
VARIANTS = [
    {"method": "activation", "alpha": 2.0, "layer": 2, "relative_top": 0.3},
    {"method": "activation", "layer": -2, "lens": "raw"},
    {"method": "activation", "layer": 0},
    {"method": "activation", "prompt_length": 37},
    {"method": "ndad", "alpha": 5.0, "top": 4, "steps": 3, "lens": "raw"},
    {"method": "ndad", "masked_layers": 3, "masked_heads": 2},
    {"method": "ndad", "heads": ((2, 1), (2, 3))},
    {"method": "ndad", "global_weight": False},
    {"method": "ndad", "local_weight": False},
    {"method": "ndad", "masked_only": True, "heads": ((1, 0), (3, 2))},
    {"method": "sled", "alpha": 0.5, "top": 4, "steps": 1, "lens": "raw"},
    {"method": "dola", "layers": "high", "relative_top": 0.3},
    {"method": "dola", "layers": (1, 2, 3, -1)},
    {"method": "dola", "layers": (0, -2), "lens": "raw"},
    {"method": "activation_dola", "alpha": 2.0, "layer": 2, "layers": (1, 3), "lens": "raw"},
    {"method": "iti", "alpha": 40.0, "top_heads": 3},
    {"method": "iti", "prompt_length": 37},
    {"method": "context"},
]
CHAT_PROMPT = (
    "<|im_start|>user\nThe great red bridge at Almada opened in 1966, and was renamed eight years "
    "later after the revolution. Trains have crossed it since 1999. Which city does it lead to, and what "
    "is it called?<|im_end|>\n<|im_start|>assistant\n"
)


class Case(NamedTuple):
    engine: Engine
    checker: ReferenceChecker
    prompt: list[int]  # It ends just before a page boundary.
    methods: list[dict]


@pytest.fixture(scope="module")
def get_case(engine_for):
    @cache
    def build_case(family, kernels=True):
        engine = add_random_steering(engine_for(family, kernels=kernels))
        is_trained = family == "smollm"
        prompt = engine.model.tokenizer.encode(CHAT_PROMPT) if is_trained else build_random_prompt(93)
        assert 28 <= len(prompt) % 32 <= 31
        methods = METHODS if (family, kernels) in BACKEND_MODELS else CORE_METHODS
        return Case(engine, ReferenceChecker(engine), prompt, methods)

    return build_case


def parametrize_models(models):
    ids = [family if kernels else f"{family}-torch" for family, kernels in models]
    return pytest.mark.parametrize("model", models, ids=ids)


def parametrize_settings(cases):
    return pytest.mark.parametrize("settings", cases, ids=lambda case: "-".join(map(str, case.values())))


@parametrize_models(ALL_MODELS)
def test_single_request(get_case, model):
    engine, checker, prompt, methods = get_case(*model)
    for settings in methods:
        checker.check_output(run_request(restart_engine(engine), prompt, settings, logprobs=12), settings)
        # Without log-probabilities, a method may skip the rows whose argmax it can't change.
        checker.check_output(run_request(restart_engine(engine), prompt, settings), settings)


@pytest.mark.usefixtures("_set_thread_count")
@parametrize_models([("qwen3", True), ("gemma3_text", True)])
def test_the_layer_kernel_on_any_number_of_threads(get_case, model):
    engine, checker, prompt, _ = get_case(*model)
    for settings in CORE_METHODS:
        checker.check_output(run_request(restart_engine(engine), prompt, settings, logprobs=12), settings)


@parametrize_settings([{"method": settings["method"]} for settings in METHODS[len(CORE_METHODS) :]])
def test_the_other_methods_on_trained_weights(get_case, settings):
    engine, checker, prompt, _ = get_case("smollm", True)
    output = run_request(restart_engine(engine), prompt, settings, logprobs=12, max_tokens=2)
    checker.check_output(output, settings)


@parametrize_models(TINY_MODELS)
def test_mixed_batch_with_sampling_and_overlapped_scheduling(get_case, model):
    engine, checker, prompt, methods = get_case(*model)
    engine, outputs = restart_engine(engine, interleaved_prefill_tokens=256, overlap_scheduling=True), []
    for seed, settings in enumerate(methods):
        greedy = submit_request(engine, prompt, settings, logprobs=3, max_tokens=max(6, len(methods) + 2))
        sampling = {"temperature": 0.8, "top_p": 0.9, "seed": seed, "max_tokens": 3}
        sampled = submit_request(engine, prompt[5 + seed : 30], settings, logprobs=3, **sampling)
        outputs += (greedy, settings), (sampled, settings)
        run_steps(engine, 1)
    assert len({sequence.request.method.method for sequence in engine.scheduler.running}) == len(methods)
    run_until_idle(engine)
    for output, settings in outputs:
        checker.check_output(output, settings)


@parametrize_models(ALL_MODELS)
def test_chunked_prefill(get_case, model):
    engine, checker, prompt, methods = get_case(*model)
    for chunk_size in (
        (1, 7, 32, 45) if model in BACKEND_MODELS else (45,) if model[0] == "smollm" else (7, 45)
    ):
        for settings in methods[1:]:
            engine = restart_engine(engine, max_num_batched_tokens=chunk_size)
            checker.check_output(run_request(engine, prompt, settings, logprobs=3), settings)


@parametrize_models(TINY_MODELS)
def test_prefix_cache_hits(get_case, model):
    engine, checker, prompt, methods = get_case(*model)
    for settings in methods:
        engine = restart_engine(engine)
        for other_settings in methods:
            if other_settings != settings:
                run_request(engine, prompt, other_settings)
        checker.check_output(run_request(engine, prompt, settings, logprobs=3), settings)
        repeat = run_request(engine, prompt, settings, logprobs=3)
        assert repeat.stats.cached_tokens == len(prompt) - 1
        checker.check_output(repeat, settings)

        next_prompt = prompt + repeat.token_ids + prompt[:4]
        next_turn = run_request(engine, next_prompt, settings, logprobs=3, max_tokens=2)
        # The output's pages were steered, and in the next turn those positions are not.
        reused_count = 0 if settings["method"] == "iti" else len(repeat.token_ids)
        assert next_turn.stats.cached_tokens >= len(prompt) + reused_count - 1
        checker.check_output(next_turn, settings)
        checker.check_output(run_request(engine, prompt[:40], settings, logprobs=3, max_tokens=2), settings)


@parametrize_models(TINY_MODELS)
def test_preemption(get_case, model):
    engine, checker, prompt, methods = get_case(*model)
    for settings in methods:
        name = settings["method"]
        token_sequence_count = 3 if name in ("ndad", "context") else 2  # Of both requests.
        engine = restart_engine(engine, token_sequence_count * (len(prompt) // 32 + 1) + (name == "ndad"))
        submit_request(engine, prompt[::-1], max_tokens=40)
        victim = run_request(engine, prompt, settings, logprobs=3)
        assert victim.stats.preemptions > 0
        checker.check_output(victim, settings)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_settings_in_one_batch(get_case, family):
    engine, checker, _, _ = get_case(family, True)
    engine = restart_engine(engine)
    outputs = [
        submit_request(engine, build_random_prompt(50), settings, logprobs=12) for settings in VARIANTS
    ]
    run_until_idle(engine)
    for output, settings in zip(outputs, VARIANTS, strict=True):
        checker.check_output(output, settings)


@parametrize_settings([*METHODS, VARIANTS[0], VARIANTS[3], {"method": "iti", "prompt_length": 37}])
def test_prompt_logprobs_with_cold_and_warm_caches(get_case, settings):
    engine, checker, _, _ = get_case("gemma2" if settings in METHODS[::2] else "qwen3", True)
    engine, prompt = restart_engine(engine, max_num_batched_tokens=90), build_random_prompt(110)
    # Without `prompt_length`, every scored position is steered.
    expected_settings = {"prompt_length": 1} | settings if settings["method"] == "iti" else settings
    for start in (1, 1, 70):
        request = {"logprob_start_len": start}
        output = run_request(engine, prompt, settings, logprobs=2, max_tokens=1, request=request)
        assert len(output.prompt_logprobs) == len(prompt) - start
        for index, logprobs in enumerate(output.prompt_logprobs, start):
            expected = checker.compute_expected_logprobs(prompt[:index], index, expected_settings)
            assert_logprobs_close(prompt[index], logprobs, expected)
        checker.check_output(output, expected_settings)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@parametrize_settings(METHODS)
def test_methods_run_after_the_logits_processors(get_case, family, settings):
    engine, checker, _, _ = get_case(family, True)
    prompt, allowed_tokens, token_ids = build_random_prompt(20), range(40, 47), []

    class RangeGrammar:
        def apply_token_bitmask(self, logits):
            logits[: allowed_tokens.start] = logits[allowed_tokens.stop :] = -torch.inf

        def advance(self, token):
            assert token in allowed_tokens

    def process_logits(logits):
        RangeGrammar().apply_token_bitmask(logits)
        logits[41] += 1.5
        for token in set(prompt + token_ids):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        for token in set(token_ids):
            logits[token] -= 0.4 + 0.2 * token_ids.count(token)
        return logits

    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}
    options = {
        "logprobs": 9,
        "max_tokens": 12,
        "logit_bias": {41: 1.5},
        "request": {"grammar": RangeGrammar()},
    }
    output = run_request(restart_engine(engine), prompt, settings, **options, **penalties)
    assert len(output.tokens) == 12
    for token in output.tokens:
        tokens = prompt + token_ids
        reference_settings = build_reference_settings(settings, tokens)
        expected = checker.reference.compute_logprobs(tokens, len(prompt), reference_settings, process_logits)
        assert token.id == expected.argmax()
        assert_logprobs_close(token.id, token.logprobs, expected)
        token_ids.append(token.id)


@parametrize_models(ALL_MODELS)
def test_the_tolerance_distinguishes_each_method_from_plain(get_case, model):
    engine, checker, prompt, methods = get_case(*model)
    token_ids = run_request(restart_engine(engine), prompt).token_ids

    def compute_difference(settings, length):
        actual, plain = (
            checker.compute_expected_logprobs(prompt + token_ids[:length], len(prompt), item)
            for item in (settings, METHODS[0])
        )
        return (actual - plain).abs().max()

    for settings in methods[1:]:
        differences = (compute_difference(settings, length) for length in range(len(token_ids)))
        assert any(difference > 10 * TOLERANCE for difference in differences), settings
