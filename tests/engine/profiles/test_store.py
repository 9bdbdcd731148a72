import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.confidence.grounding.features import SourceVocabulary, SpanToken
from sharpserve.engine.profiles import store
from sharpserve.engine.profiles.store import (
    SHIPPED_PROFILE_DIRECTORY,
    Profile,
    find_profile,
    get_preset_settings,
    save_profile,
)
from sharpserve.errors import StartupError
from tests.support.grounding import build_grounding_tensors

PROFILE = Profile("model", "f" * 64, {"copy_scores": torch.ones(4, 4)})
NEW_PROFILE = replace(PROFILE, model="new", tensors={"copy_scores": torch.ones(1)})


@pytest.fixture
def profile_path(tmp_path):
    return save_profile(PROFILE, tmp_path)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_truncated_file_is_reported(profile_path, tmp_path, pattern):
    [path] = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StartupError, match=f"{profile_path.name} is damaged"):
        find_profile(tmp_path, PROFILE.fingerprint)


def test_interrupted_write_keeps_the_old_profile(profile_path, tmp_path, monkeypatch):
    rename = Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda self, path: 1 / 0 if path == profile_path else rename(self, path)
    )
    with pytest.raises(ZeroDivisionError):
        save_profile(NEW_PROFILE, tmp_path, overwrite=True)
    assert find_profile(tmp_path, PROFILE.fingerprint).tensors["copy_scores"].shape == (4, 4)


@pytest.mark.parametrize(("overwrite", "expected_model"), [(False, "model"), (True, "new")])
def test_existing_profile_is_replaced_only_with_overwrite(profile_path, tmp_path, overwrite, expected_model):
    assert save_profile(NEW_PROFILE, tmp_path, overwrite=overwrite) == profile_path
    assert find_profile(tmp_path, PROFILE.fingerprint).model == expected_model


@pytest.fixture(
    params=["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM2-1.7B-Instruct", "SmolLM3-3B"]
)
def shipped_tensors(request, tmp_path):
    headers = [json.loads(path.read_text()) for path in SHIPPED_PROFILE_DIRECTORY.glob("*.json")]
    fingerprints = {header["model"]: header["fingerprint"] for header in headers}
    assert len(fingerprints) == 4
    return find_profile(tmp_path, fingerprints[f"HuggingFaceTB/{request.param}"]).tensors


def test_shipped_profile_has_head_scores_and_a_fitted_detector(shipped_tensors):
    assert shipped_tensors["copy_scores"].max() > 0.5
    assert Detector(len(shipped_tensors["copy_scores"]), shipped_tensors).is_fitted


def test_the_shipped_grounding_detector_matches_the_features(shipped_tensors):
    detector = GroundingDetector(len(shipped_tensors["copy_scores"]), shipped_tensors)
    direction = detector.normalize_hidden_states(shipped_tensors["grounding_probes"].sum(0, keepdim=True))
    projections = detector.project_hidden_states(torch.cat([direction, -direction])).tolist()
    vocabulary = SourceVocabulary(["The bridge opened in 1987."])
    supported, unsupported = (
        detector.score_span(text, [SpanToken(text, tuple(projection))], vocabulary)
        for text, projection in zip(
            ("The bridge opened in 1987.", "The tunnel closed in 1978."), projections, strict=True
        )
    )
    assert supported.calibrated
    assert supported.score > detector.span_threshold > unsupported.score


def test_lexical_features_alone_favour_a_supported_span(shipped_tensors):
    detector = GroundingDetector(len(shipped_tensors["copy_scores"]), shipped_tensors)
    hidden_states = torch.zeros(1, *shipped_tensors["grounding_probes"].shape[1:])
    [projection] = detector.project_hidden_states(hidden_states).tolist()
    vocabulary = SourceVocabulary(["The bridge opened in 1987."])
    supported, unsupported = (
        detector.score_span(text, [SpanToken(text, tuple(projection))], vocabulary).score
        for text in ("The bridge opened in 1987.", "The tunnel closed in 1978.")
    )
    assert supported > unsupported


def test_a_user_profile_without_a_grounding_detector_gets_the_shipped_one(tmp_path, monkeypatch):
    def save_tensors(directory, tensors):
        save_profile(replace(PROFILE, tensors=tensors), directory, overwrite=True)

    shipped_tensors, user_tensors = build_grounding_tensors(4, 8), build_grounding_tensors(4, 2)
    monkeypatch.setattr(store, "SHIPPED_PROFILE_DIRECTORY", tmp_path / "shipped")
    save_tensors(tmp_path / "shipped", shipped_tensors | {"iti_probe_accuracy": torch.ones(1)})
    save_tensors(tmp_path, PROFILE.tensors)
    assert find_profile(tmp_path, PROFILE.fingerprint).tensors.keys() == {"copy_scores", *shipped_tensors}
    save_tensors(tmp_path, user_tensors)
    assert find_profile(tmp_path, PROFILE.fingerprint).tensors["grounding_probes"].shape == (2, 3, 2)


def test_measured_head_scores_do_not_hide_a_profile_that_ships_later(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SHIPPED_PROFILE_DIRECTORY", tmp_path / "shipped")
    scores = {"copy_scores": torch.zeros(4, 4), "copy_attention": torch.zeros(4, 4)}
    path = store.add_tensors(tmp_path, PROFILE.model, PROFILE.fingerprint, scores)
    tensors = {name: torch.ones(4, 4) for name in (*scores, "detector_probe", "iti_probe_accuracy")}
    settings = {"ndad": {"alpha": 4}, "activation": {"layer": 2}}
    save_profile(Profile(PROFILE.model, PROFILE.fingerprint, tensors, "ndad", settings), tmp_path / "shipped")
    profile = find_profile(tmp_path, PROFILE.fingerprint)
    torch.testing.assert_close(profile.tensors, tensors)
    assert (profile.default_method, profile.settings) == ("ndad", settings)

    edits = {"default_method": "plain", "settings": {"activation": {"layer": 3}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))
    profile = find_profile(tmp_path, PROFILE.fingerprint)
    assert (profile.default_method, profile.settings) == ("plain", settings | edits["settings"])


def test_llama_2_presets_are_matched_by_model_name():
    expected = {"activation": {"layer": 34, "alpha": 0.8, "lens": "raw"}}
    assert get_preset_settings("meta-llama/Llama-2-13b-chat-hf") == expected
    assert get_preset_settings("meta-llama/Llama-3.1-70B-Instruct") == {}
