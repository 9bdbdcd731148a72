"""Selecting the draft model, and starting without one that can't be used."""

import logging
from dataclasses import replace

import pytest

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model import memory
from sharpserve.engine.profiles import store
from sharpserve.engine.speculation import loader
from sharpserve.engine.startup import build_engine, load_profile
from sharpserve.evaluation.config import BatchEngineConfig
from tests.support.engines import build_random_prompt, run_request
from tests.support.hub import add_cached_repository, serve_mock_hub
from tests.support.hybrid_models import save_hybrid_model
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Of a target whose profile names a draft model with fewer padding rows in its embedding."""
    directory = tmp_path_factory.mktemp("speculation")
    settings = {"model": save_tiny_model("qwen3", directory / "target"), "device": "cpu"}
    settings |= {"profile_dir": str(directory), "kv_cache_tokens": 1024}
    draft_name = save_tiny_model("mistral", directory / "draft", vocab_size=257)
    profile = replace(load_profile(EngineConfig(**settings)), speculative_model=draft_name)
    store.save_profile(profile, directory, overwrite=True)
    return settings


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_profile_names_the_draft_model_and_the_flag_overrides_it(settings):
    engine = build_engine(EngineConfig(**settings))
    baseline = build_engine(EngineConfig(**settings, speculative_model="none"))
    assert engine.speculator.draft_model is not None
    assert baseline.speculator.draft_model is None
    prompt, sampling = [299, *build_random_prompt(5)], {"temperature": 1, "seed": 0, "max_tokens": 30}
    assert (
        run_request(engine, prompt, **sampling).token_ids
        == run_request(baseline, prompt, **sampling).token_ids
    )


def test_evaluation_and_zero_rows_load_no_draft_model(settings):
    assert build_engine(BatchEngineConfig(**settings)).speculator.draft_model is None
    assert build_engine(EngineConfig(**settings, speculative_rows=0)).speculator is None


@pytest.mark.parametrize(
    ("problem", "expected_text"),
    [
        ("missing", "Can't load"),
        ("vocabulary", "vocabulary"),
        ("backend", "torch backend"),
        ("hybrid", "hybrid model"),
        ("memory", "KV"),
    ],
)
def test_an_unusable_draft_model_is_one_warning(
    settings, tmp_path, caplog, monkeypatch, problem, expected_text
):
    def size_kv_cache_without_memory(*arguments):
        monkeypatch.setattr(memory, "measure_free_memory", lambda *_: 0)
        return memory.compute_kv_cache_size(*arguments)

    overrides = {}
    if problem == "missing":
        overrides["speculative_model"] = str(tmp_path)
    elif problem == "vocabulary":
        overrides["speculative_model"] = save_tiny_model("qwen3", tmp_path)
        tokenizer_path = tmp_path / "tokenizer.json"
        tokenizer_path.write_text(tokenizer_path.read_text().replace('"a":', '"aa":'))
    elif problem == "hybrid":
        overrides["speculative_model"] = save_hybrid_model("lfm2", tmp_path)
    elif problem == "backend":
        overrides |= {"kernels": False, "speculative_model": settings["model"]}
    else:
        monkeypatch.setattr(loader, "compute_kv_cache_size", size_kv_cache_without_memory)
    engine = build_engine(EngineConfig(**settings | overrides))
    [warning] = get_warnings(caplog)
    assert "Running without the draft model" in warning
    assert expected_text in warning
    assert run_request(engine, [5]).finished.reason == "length"


def test_a_backend_without_draft_support_ignores_the_profile_draft_model_silently(settings, caplog):
    """Like a GPU's backends, for which the default model must not start with a warning."""
    assert build_engine(EngineConfig(**settings, kernels=False)).speculator is None
    assert get_warnings(caplog) == []


@pytest.mark.parametrize("is_cached", [False, True])
def test_an_unreachable_hub_gets_one_request_and_no_retries(settings, tmp_path, is_cached):
    if is_cached:
        add_cached_repository(tmp_path, "org/draft", settings["model"])
    config = EngineConfig(**settings, speculative_model="org/draft", download_dir=str(tmp_path))
    with serve_mock_hub() as requested_paths:
        engine = build_engine(config)
    assert (engine.speculator.draft_model is not None) == is_cached
    assert len(requested_paths) == 1


def test_a_draft_model_with_more_padding_rows_proposes_only_tokens_of_the_target(settings, tmp_path):
    draft_name = save_tiny_model("mistral", tmp_path, vocab_size=3000)
    engine = build_engine(EngineConfig(**settings, speculative_model=draft_name))
    engine.speculator._estimate_model_gain = lambda drafts: 1.0
    output = run_request(engine, build_random_prompt(5), temperature=1, seed=0, max_tokens=20)
    assert output.finished.reason == "length"
    assert output.stats.draft_tokens > 0


def test_the_draft_kv_pool_has_no_more_pages_than_the_target_pool(settings):
    engine = build_engine(
        EngineConfig(**settings | {"kv_cache_tokens": None}, max_model_len=64, max_num_seqs=1)
    )
    assert engine.speculator.draft_model.page_pool.size == engine.page_pool.size


def test_a_user_profile_inherits_the_shipped_draft_model(tmp_path):
    fingerprint = "8decd8a480f175c3d14ce378e6a3d2af96ca0f61dfe2d98b6f63f268e24ddb5f"  # SmolLM2-1.7B-Instruct
    store.save_profile(store.Profile("calibrated", fingerprint, {}), tmp_path)
    profile = store.find_profile(tmp_path, fingerprint)
    assert (profile.model, profile.speculative_model) == ("calibrated", "HuggingFaceTB/SmolLM2-135M-Instruct")
