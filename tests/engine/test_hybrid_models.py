"""Models with recurrent layers against transformers, under every scheduling condition."""

import logging
import random
from functools import cache
from typing import NamedTuple

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.cache_utils import Cache
from transformers.models.granitemoehybrid import modeling_granitemoehybrid

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.decoding.ops.head_mask import COPY_ATTENTION_KEY, COPY_SCORES_KEY
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.model import memory
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.startup import Profile, build_engine
from sharpserve.errors import InvalidRequestError, StartupError
from tests.support.engines import (
    FixedRerank,
    add_random_detector,
    add_random_head_scores,
    add_random_steering,
    build_random_prompt,
    restart_engine,
    run_request,
    run_steps,
    run_until_idle,
    submit_request,
)
from tests.support.exactness import METHODS, ReferenceChecker, assert_logprobs_close
from tests.support.hf_comparison import assert_engine_matches, build_unprofiled_engine
from tests.support.hybrid_models import HYBRID_FAMILIES, save_hybrid_model

pytestmark = pytest.mark.slow

PROMPT = build_random_prompt(93)


class Case(NamedTuple):
    engine: Engine
    checker: ReferenceChecker

    def check_logprobs(self, output):
        """Of a `plain` request, in one forward pass."""
        prompt = output.request.prompt
        logits = self.checker.reference.model(torch.tensor([prompt + output.token_ids])).logits[0]
        for token, expected in zip(output.tokens, logits[len(prompt) - 1 : -1].log_softmax(1), strict=True):
            assert_logprobs_close(token.id, token.logprobs, expected)


@pytest.fixture(scope="module")
def get_case(tmp_path_factory):
    @cache
    def build_case(family="qwen3_5_text"):
        directory = save_hybrid_model(family, tmp_path_factory.mktemp(family))
        config = EngineConfig(model=directory, device="cpu", kv_cache_tokens=2048)
        # The recurrent layers have scores too, so a method that selected them would fail its test.
        scores = torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
        tensors = {COPY_SCORES_KEY: scores, COPY_ATTENTION_KEY: scores}
        engine = build_engine(config, Profile(directory, Checkpoint(config).fingerprint, tensors))
        return Case(engine, ReferenceChecker(engine))

    return build_case


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_alone_batched_chunked_and_preempted(get_case, family):
    case = get_case(family)
    case.check_logprobs(run_request(restart_engine(case.engine), PROMPT, logprobs=5))

    engine = restart_engine(case.engine, max_num_batched_tokens=23, overlap_scheduling=True)
    prompts = [build_random_prompt(length, seed) for seed, length in enumerate((1, 2, 5, 5, 50))]
    outputs = [submit_request(engine, prompt, logprobs=5) for prompt in prompts]
    run_until_idle(engine)
    for output in outputs:
        case.check_logprobs(output)
    assert_engine_matches(engine, case.checker.reference.model)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_of_a_multimodal_checkpoint_is_served(tmp_path, family):
    text_config = AutoConfig.from_pretrained(save_hybrid_model(f"{family}_text", tmp_path)).to_dict()
    vision_config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    is_tied = family == "qwen3_5"
    config = AutoConfig.for_model(
        family,
        text_config=text_config | {"tie_word_embeddings": is_tied},
        vision_config=vision_config | {"out_hidden_size": 64},
        tie_word_embeddings=is_tied,
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    assert_engine_matches(build_unprofiled_engine(tmp_path, kernels=False), model)


@pytest.mark.parametrize("settings", METHODS, ids=lambda settings: settings["method"])
def test_each_method_with_cold_and_warm_caches(get_case, settings):
    # Qwen gates a head's output after the intervention, and the reference intervenes after the gate.
    engine = add_random_steering(get_case("lfm2" if settings["method"] == "iti" else "qwen3_5_text").engine)
    engine.model.info.profile_tensors["iti_probe_accuracy"][::2] = -1
    checker = ReferenceChecker(engine)
    engine = restart_engine(engine, max_num_batched_tokens=45)
    for cached_count in (0, len(PROMPT) - 1):
        output = run_request(engine, PROMPT, settings, logprobs=3, max_tokens=3)
        assert output.stats.cached_tokens == cached_count
        checker.check_output(output, settings)


def test_head_scores_are_measured_in_the_attention_layers(get_case, tmp_path):
    directory = get_case("lfm2").engine.model.name
    config = EngineConfig(model=directory, device="cpu", kv_cache_tokens=2048, profile_dir=str(tmp_path))
    engine = build_engine(config)
    output = run_request(engine, PROMPT, "ndad", logprobs=3, max_tokens=2)
    assert engine.model.info.profile_tensors[COPY_ATTENTION_KEY].all(1).tolist() == [False, True, False, True]
    ReferenceChecker(engine).check_output(output, {"method": "ndad"})


def test_ndad_rejects_a_head_in_a_recurrent_layer(get_case):
    with pytest.raises(InvalidRequestError, match=r"attention layers, \[1, 3\]"):
        get_case().engine.model.resolve_method({"method": "ndad", "heads": [[2, 0]]})


def test_a_prefix_is_reused_up_to_its_longest_snapshot(get_case):
    case = get_case()
    engine = restart_engine(case.engine)
    answer = run_request(engine, PROMPT).token_ids
    for prompt, cached_count in [
        ([*PROMPT, *answer, 7, 8], len(PROMPT) + len(answer) - 1),  # The next turn.
        ([*PROMPT[:-3], 7, 8], 64),  # The same, if the template drops the end of the generation prompt.
        ([*PROMPT[:40], *PROMPT], 0),  # It shares a page, where it takes a snapshot.
        ([*PROMPT[:40], 7, 8], 32),
    ]:
        output = run_request(engine, prompt, logprobs=3, max_tokens=2)
        assert output.stats.cached_tokens == cached_count
        case.check_logprobs(output)


@pytest.mark.parametrize("length", [93, 96, 98])
def test_choices_share_one_prefill(get_case, length):
    engine = restart_engine(get_case("lfm2").engine)
    output = run_request(engine, build_random_prompt(length), "activation", request={"n": 3}, max_tokens=2)
    assert [output.get_choice(index).stats.cached_tokens for index in range(3)] == [0, length - 1, length - 1]


def test_a_rerank_candidate_has_the_logprobs_of_its_tokens(get_case):
    case = get_case()
    engine, request = (
        add_random_detector(case.engine),
        {"method": FixedRerank(fork_index=2), "return_trace": True},
    )
    output = run_request(engine, PROMPT, request=request, logprobs=3)
    assert len(output.finished.candidate_traces) > 1
    case.check_logprobs(output)


def test_scored_continuations_share_their_context(get_case):
    engine, checker = get_case()
    engine = restart_engine(engine)
    for continuation, cached_count in (([5, 6, 7], 0), ([8, 9], 49)):
        prompt = PROMPT[:50] + continuation
        output = run_request(engine, prompt, logprobs=2, max_tokens=0, request={"logprob_start_len": 50})
        assert output.stats.cached_tokens == cached_count
        for index, logprobs in enumerate(output.prompt_logprobs, 50):
            expected = checker.compute_expected_logprobs(prompt[:index], index, METHODS[0])
            assert_logprobs_close(prompt[index], logprobs, expected)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_events_gives_exact_outputs(get_case, seed, monkeypatch):
    """With few pages and slots, cancellations, stop tokens, and passes that fail after updating a state."""
    case, generator = get_case("lfm2" if seed < 2 else "granitemoehybrid"), random.Random(seed)
    backend = case.engine.loaded_model.backend
    slot_count, compute_outputs = backend.state_cache.slot_count, backend.run_layers

    def run_layers(*arguments):
        compute_outputs(*arguments)
        if generator.random() < 0.03:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(backend, "run_layers", run_layers)
    backend.state_cache.allocate(9)
    engine = restart_engine(case.engine, 10, max_num_batched_tokens=40, overlap_scheduling=seed % 2)
    texts, outputs = [PROMPT], []
    for _ in range(90):
        event = generator.random()
        if event < 0.25:
            prompt = generator.choice(texts)[: generator.choice([1, 33, 64, 80, 120, 120])]
            # With an alpha of 0, these take the entropy cache or a second slot, but equal `plain`.
            name = generator.choice(["activation", "ndad"])
            options = {"stop_token_ids": frozenset(range(20)), "request": {"group_id": str(len(outputs))}}
            outputs.append(
                submit_request(engine, prompt, {"method": name, "alpha": 0}, logprobs=3, **options)
            )
        elif outputs and event < 0.3:
            engine.abort_request(generator.choice(outputs).request)
        elif outputs and event < 0.45:
            previous_turn = generator.choice(outputs)
            texts.append(previous_turn.request.prompt + previous_turn.token_ids + [9])
        else:
            run_steps(engine, 2)
    run_until_idle(engine)
    backend.state_cache.allocate(slot_count)

    assert engine.scheduler._states.pool.num_available_slots == 8
    assert any(output.stats.cached_tokens for output in outputs)
    for output in outputs:
        case.check_logprobs(output)


def test_decoding_sequences_share_one_call_of_a_mixer(get_case):
    engine = restart_engine(get_case("lfm2").engine)
    for length in (3, 4, 5):
        submit_request(engine, build_random_prompt(length, seed=length))
    run_steps(engine, 2)
    shapes, projection = [], engine.loaded_model.backend._hf_decoder.layers[0].conv.in_proj
    with projection.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        run_steps(engine, 1)
    assert shapes == [(3, 1, 64)]


def test_a_short_chunk_is_not_padded_to_the_configured_mamba_chunk_size(tmp_path, monkeypatch):
    directory = save_hybrid_model("granitemoehybrid", tmp_path, mamba_chunk_size=256)
    engine = add_random_head_scores(build_unprofiled_engine(directory, kernels=False))
    case, segment_lengths = Case(engine, ReferenceChecker(engine)), []
    segment_sum = modeling_granitemoehybrid.segment_sum

    def record_segment_length(values):
        segment_lengths.append(values.shape[-1])
        return segment_sum(values)

    with monkeypatch.context() as patch:
        patch.setattr(modeling_granitemoehybrid, "segment_sum", record_segment_length)
        output = run_request(engine, PROMPT, logprobs=3)
    assert max(segment_lengths) == 32
    case.check_logprobs(output)


@torch.inference_mode()
def test_a_state_is_never_rewound(get_case):
    backend = restart_engine(get_case("lfm2").engine).loaded_model.backend
    backend.forward(ForwardBatch([TokenChunk([1, 2, 3], 0, [0])]), HiddenStates(()))
    with pytest.raises(ValueError, match="starts at 2, but state_slot 0 has length 3"):
        backend.forward(ForwardBatch([TokenChunk([3], 2, [0])]), HiddenStates(()))


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_a_mixer_that_drops_its_recurrent_state_is_rejected_at_load(get_case, family, monkeypatch):
    directory, update_state = get_case(family).engine.model.name, Cache.update_recurrent_state
    monkeypatch.setattr(
        Cache,
        "update_recurrent_state",
        lambda cache, state, *arguments, **options: update_state(cache, 0 * state, *arguments, **options),
    )
    with pytest.raises(StartupError, match="doesn't match its own forward pass"):
        build_unprofiled_engine(directory, kernels=False)


def test_memory_is_divided_between_states_and_the_kv_of_attention_layers(get_case, monkeypatch, caplog):
    directory = get_case("lfm2").engine.model.name
    config = EngineConfig(model=directory, device="cpu", kernels=False, max_num_seqs=100)
    profile = Profile(config.model, Checkpoint(config).fingerprint, {})
    free_bytes, slot_bytes, token_bytes = 2 * 10**6, 2 * 64 * 3 * 4, 2 * 2 * 2 * 16 * 4
    monkeypatch.setattr(memory, "measure_free_memory", lambda *_: free_bytes)
    with caplog.at_level(logging.WARNING):
        engine = build_engine(config, profile)
    sequence_count = (free_bytes // 5 // slot_bytes - 1) // 4
    assert engine.scheduler.limits.max_sequences == sequence_count == 64
    assert "--max-num-seqs is lowered to 64" in caplog.text
    kv_bytes = free_bytes - (4 * sequence_count + 1) * slot_bytes
    assert engine.page_pool.size == int(0.4 * (kv_bytes // (PAGE_TOKENS * token_bytes)))
