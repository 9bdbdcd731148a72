"""Compatibility with stored profiles.

The code of commit d6ac91f wrote the profile in format_1/, and recorded expected.json from it and from
inputs.safetensors. Never regenerate these files: they stand for the profiles that users already have.
"""

import json
from pathlib import Path

import pytest
import safetensors.torch

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.trace import GenerationTrace, TokenStats
from sharpserve.decoding import ModelInfo
from sharpserve.decoding.registry import METHODS
from sharpserve.engine.profiles.store import find_profile
from sharpserve.evaluation.tasks.eval_set import DETECTOR, get_training_fingerprints

DIRECTORY = Path(__file__).parent / "format_1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
NUM_LAYERS, NUM_HEADS = 12, 4


@pytest.fixture(scope="module")
def profile():
    return find_profile(DIRECTORY, "d6ac91f".ljust(64, "0"))


def load_candidates(case):
    inputs = safetensors.torch.load_file(DIRECTORY / "inputs.safetensors")
    expected = EXPECTED["detector"][case]
    for index, text in enumerate(expected["texts"]):
        token_stats = [TokenStats(*row) for row in inputs[f"{case}.{index}.token_stats"].tolist()]
        hidden_states = inputs[f"{case}.{index}.hidden_states"]
        yield GenerationTrace(
            list(range(len(token_stats))), text, token_stats, hidden_states, expected["is_complete"]
        )


@pytest.mark.parametrize("case", EXPECTED["detector"])
def test_detector_gives_the_recorded_selection_and_score(profile, case):
    expected = EXPECTED["detector"][case]
    index, confidence = Detector(NUM_LAYERS, profile.tensors).select_candidate(list(load_candidates(case)))
    assert (index, confidence.calibrated) == (expected["selected_index"], expected["calibrated"])
    assert confidence.score == pytest.approx(expected["score"], abs=1e-5)


def test_settings_and_tensors_give_the_recorded_requirements(profile):
    model = ModelInfo(NUM_LAYERS, NUM_HEADS, 10, False, profile.tensors)
    assert (profile.model, profile.default_method) == ("example/tiny-model", "ndad")
    assert [name for name, cls in METHODS.items() if cls.get_unsupported_reason(model)] == ["grounded"]
    requirements = {}
    for name, settings in profile.settings.items():
        method = METHODS[name].model_validate(
            METHODS[name].get_model_defaults(model) | settings, context=model
        )
        requirements[name] = method.get_requirements(model)

    assert (requirements["activation"].entropy_layer, requirements["activation"].lens) == (9, "raw")
    assert requirements["dola"].layers == (6, 8, 10)
    assert (requirements["ndad"].contrast_intervention.gates == 0).nonzero().tolist() == EXPECTED[
        "masked_heads"
    ]
    shifts = requirements["iti"].steering_intervention.shifts
    assert shifts.any(2).nonzero().tolist() == EXPECTED["steered_heads"]
    assert shifts[shifts.any(2)].flatten().tolist() == pytest.approx(EXPECTED["shifts"])


@pytest.mark.parametrize(
    ("name", "expected"), [(DETECTOR, {3, 2**62}), ("activation", {-5, 7}), ("iti", {11})]
)
def test_training_fingerprints_are_read(profile, name, expected):
    assert get_training_fingerprints([name], profile.tensors) == expected
