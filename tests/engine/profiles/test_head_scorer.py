"""Head scores are measured when a request first needs them, beside other requests, and are then stored."""

import json
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.model import lm_head
from sharpserve.engine.offline import measure_head_scores
from sharpserve.engine.profiles import head_scores
from sharpserve.engine.profiles.head_scorer import HeadScoreStore
from sharpserve.engine.profiles.store import Profile, find_profile, get_lock_path, save_profile
from sharpserve.engine.startup import build_engine
from tests.support.engines import (
    add_random_head_scores,
    build_random_prompt,
    run_request,
    run_steps,
    run_until_idle,
    submit_request,
)
from tests.support.exactness import ReferenceChecker
from tests.support.hf_comparison import build_unprofiled_engine
from tests.support.hybrid_models import save_hybrid_model
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

FINGERPRINT = "f" * 64
PROMPT = build_random_prompt(20)


@pytest.fixture(scope="module")
def loaded_engine(tmp_path_factory):
    settings = {"num_hidden_layers": 2, "max_position_embeddings": 256}
    return build_unprofiled_engine(save_tiny_model("qwen3", tmp_path_factory.mktemp("model"), **settings))


@pytest.fixture
def start_engine(loaded_engine, tmp_path):
    """An engine without head scores, which stores them in `tmp_path`."""

    def start(page_count=32, directory=tmp_path, **settings):
        model = replace(loaded_engine.model, info=replace(loaded_engine.model.info, profile_tensors={}))
        score_store = HeadScoreStore(directory, "model", FINGERPRINT)
        config = EngineConfig(**settings)
        return Engine(loaded_engine.loaded_model, model, config, page_count, score_store=score_store)

    return start


@torch.inference_mode()
def assert_scores_match_transformers(engine):
    info, model = engine.model.info, engine.model
    hf_model = AutoModelForCausalLM.from_pretrained(model.name, attn_implementation="eager")
    results = []
    for trial in head_scores.build_trials(info, model.tokenizer, 256):
        needle = trial.tokens[trial.answer_start :]
        start = next(index for index in range(256) if trial.tokens[index : index + len(needle)] == needle)
        attentions = hf_model(torch.tensor([trial.tokens]), output_attentions=True).attentions
        weights = torch.cat([item for item in attentions if item is not None])[:, :, -len(needle) - 1 : -1]
        is_source = weights.argmax(3) == start + torch.arange(len(needle))
        results.append(torch.stack([is_source, weights.diagonal(start, 2, 3)]).mean(3))
    actual = [info.profile_tensors[key][info.attention_layers] for key in ("copy_scores", "copy_attention")]
    torch.testing.assert_close(torch.stack(actual), torch.stack(results).mean(0), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_scores_match_transformers_with_softcaps_windows_and_recurrent_layers(tmp_path, family):
    save_model = save_hybrid_model if family == "lfm2" else save_tiny_model
    directory = save_model(family, tmp_path, max_position_embeddings=256)
    engine = build_unprofiled_engine(directory, profile_dir=str(tmp_path / "profiles"))
    measure_head_scores(engine)
    assert_scores_match_transformers(engine)


def test_a_start_measures_nothing_and_the_next_one_finds_the_scores(loaded_engine, tmp_path):
    config = EngineConfig(model=loaded_engine.model.name, profile_dir=str(tmp_path), max_model_len=64)
    engine = build_engine(config)
    run_request(engine, PROMPT, "activation")
    run_request(engine, PROMPT, {"method": "ndad", "heads": [[0, 1]]})
    assert (engine.model.info.profile_tensors, list(tmp_path.iterdir())) == ({}, [])
    output = run_request(engine, PROMPT, "ndad", logprobs=3)
    ReferenceChecker(engine).check_output(output, {"method": "ndad"})
    assert_scores_match_transformers(build_engine(config))


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_other_requests_proceed_while_the_scores_are_measured(start_engine, overlap_scheduling):
    engine = start_engine(interleaved_prefill_tokens=24, overlap_scheduling=overlap_scheduling)
    long_output = submit_request(engine, build_random_prompt(200), max_tokens=50, request={"n": 3})
    deferred_output = submit_request(engine, PROMPT, "ndad")
    run_steps(engine, 2)
    short_output = submit_request(engine, PROMPT, max_tokens=2)
    run_steps(engine, 6)
    assert (short_output.finished.reason, deferred_output.events) == ("length", [])
    assert engine.get_stats().waiting["ndad"] == 1
    for step_index, _ in enumerate(engine.run_steps()):
        for sequence in list(engine.scheduler.running):
            if sequence.request.attention_observer and step_index % 3 == 0 and not overlap_scheduling:
                engine.scheduler.preempt(sequence)
    assert (len(long_output.tokens), len(deferred_output.tokens)) == (150, 6)
    assert engine.get_stats().kv_pages_used == 0
    assert_scores_match_transformers(engine)


def test_a_large_gram_matrix_is_summed_in_slices_beside_other_requests(loaded_engine, monkeypatch):
    monkeypatch.setattr(lm_head, "_GRAM_SLICE_COST", 64**2 * 32)  # 32 of the 300 rows.
    engine = add_random_head_scores(build_unprofiled_engine(loaded_engine.model.name))
    outputs = [submit_request(engine, PROMPT, method, logprobs=3) for method in ("ndad", "ndad", "plain")]
    run_steps(engine, 8)
    assert (outputs[0].events, outputs[2].finished.reason) == ([], "length")
    run_until_idle(engine)
    ReferenceChecker(engine).check_output(outputs[1], {"method": "ndad"})


def test_the_measurement_outlives_an_aborted_request(start_engine, tmp_path):
    engine = start_engine()
    output = submit_request(engine, PROMPT, "ndad")
    engine.abort_request(output.request)
    run_until_idle(engine)
    assert [event.reason for event in output.events] == ["cancelled"]
    assert "copy_scores" in find_profile(tmp_path, FINGERPRINT).tensors


def test_a_failed_measurement_fails_its_requests_and_is_retried(start_engine, monkeypatch):
    def run_out_of_memory(*arguments):
        raise MemoryError

    engine = start_engine()
    with monkeypatch.context() as patch:
        patch.setattr(head_scores.NeedleTrial, "observe_attention", run_out_of_memory)
        assert run_request(engine, PROMPT, "ndad").finished.reason == "error"
    assert run_request(engine, PROMPT, "ndad").finished.reason == "length"


def test_scores_join_a_profile_that_was_saved_meanwhile_and_other_replicas_use_them(start_engine, tmp_path):
    engine, replica = start_engine(), start_engine()
    path = save_profile(Profile("model", FINGERPRINT, {"detector_probe": torch.ones(2)}, "dola"), tmp_path)
    scores = measure_head_scores(engine)
    assert find_profile(tmp_path, FINGERPRINT).tensors.keys() == {"detector_probe", *scores}
    assert json.loads(path.read_text())["default_method"] == "dola"
    submit_request(replica, PROMPT, "ndad")
    assert not replica.head_scorer.is_measuring


@pytest.mark.parametrize("cause", ["locked", "damaged", "unwritable", "small KV cache"])
def test_scores_that_cannot_be_stored_are_still_used(start_engine, tmp_path, cause):
    path = tmp_path / f"{FINGERPRINT[:16]}.json"
    if cause in ("damaged", "unwritable"):
        path.write_text("{")
    engine = start_engine(2 if cause == "small KV cache" else 32, path if cause == "unwritable" else tmp_path)
    with FileLock(get_lock_path(tmp_path, FINGERPRINT if cause == "locked" else "0")):
        assert run_request(engine, PROMPT, "ndad").finished.reason == "length"
    assert not list(tmp_path.glob("*.safetensors"))


def test_calibrate_gets_no_truncated_scores_to_store(start_engine):
    engine = start_engine(page_count=12)
    assert measure_head_scores(engine) == {}
    assert "copy_scores" in engine.model.info.profile_tensors
