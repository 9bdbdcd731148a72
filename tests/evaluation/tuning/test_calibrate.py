"""`calibrate` from the command line, on a tiny model."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest

from sharpserve.decoding.base import Method
from sharpserve.decoding.registry import METHODS, register_method
from sharpserve.engine.core import Engine
from sharpserve.engine.startup import build_engine
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.tasks import loading
from sharpserve.evaluation.tuning import calibrate
from tests.evaluation.support import (
    build_choice_rows,
    build_question_rows,
    build_reading_rows,
    get_names,
)

pytestmark = pytest.mark.slow


def test_calibrate_writes_a_profile_that_the_engine_and_eval_use(cli, write_rows, monkeypatch):
    tuning_file = write_rows("a.jsonl", build_reading_rows(6))
    choices_file = write_rows("choices.jsonl", build_choice_rows(12))
    check_file = write_rows("b.jsonl", build_question_rows(2) + build_question_rows(1, "read"))
    flags = ["--data", tuning_file, "--limit", 4, "--iti-data", choices_file]
    flags += ["--check", check_file, "--check", choices_file, "--check-limit", 2]
    report = cli.get_report("calibrate", *flags)
    held_out, closed_book, multiple_choice = report["sections"]
    names = [name for name in METHODS if name not in ("rerank", "grounded")]
    assert get_names(held_out["methods"]) == names
    assert get_names(closed_book["methods"]) == [name for name in names if name != "context"]
    assert "Excluded: 6 used for tuning or fitting." in multiple_choice["notes"]
    assert "gains significantly over plain" in report["conclusions"][0]
    assert "The default method stays activation." in report["conclusions"]

    model = build_engine(cli.config).model
    assert model.method_names == names
    assert model.settings == {}, "Four questions can show no gain."

    eval_report = cli.get_report("eval", "--data", tuning_file, "--data", choices_file, "--methods", "iti")
    assert [section["questions"] for section in eval_report["sections"]] == [2, 6]

    # A repeated run finds all of its work in the cache.
    monkeypatch.delattr(Engine, "add_request")
    monkeypatch.delattr(calibrate, "fit_iti")
    assert cli.get_report("calibrate", *flags)["sections"] == report["sections"]
    assert list(cli.output_directory.glob("profile-*/*.json")), "The replaced profile was not backed up."


def test_calibrate_adopts_a_significant_gain_and_skips_failed_downloads(cli, write_rows, monkeypatch):
    rows = [{"question": f"Number {n}?", "answer": "none"} for n in range(60)]
    flags = ["--data", write_rows("a.jsonl", rows), "--methods", "dola:layers=high", "--max-tokens", 8]
    changes = cli.get_report("eval", *flags, "--detectors", "none")["sections"][0]["methods"][1]["changes"]
    rows = [
        {"question": change["question"], "answers": [change["answer"]]}
        for change in changes
        if change["answer"]
    ]

    def fail_download(task):
        raise loading.DownloadError(f"Can't download {task.name}.")

    monkeypatch.setattr(loading, "_download_rows", fail_download)
    monkeypatch.setattr(calibrate, "METHODS", {name: METHODS[name] for name in ("dola", "iti")})
    flags = ["--data", write_rows("b.jsonl", rows), "--metric", "exact_match", "--max-tokens", 8]
    conclusions = " ".join(cli.get_report("calibrate", *flags)["conclusions"])
    assert "changes from activation to dola" in conclusions
    assert "iti was skipped" in conclusions
    assert "Can't download triviaqa" in conclusions
    default_method = build_engine(cli.config).model.resolve_method(None)
    assert (default_method.method, default_method.layers) == ("dola", "high")


def test_calibrate_keeps_a_setting_that_no_other_significantly_outscores(cli, write_rows):
    [path] = Path(cli.config.profile_dir).glob("*.json")
    settings = {"sled": {"alpha": 0.7}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"settings": settings}))
    rows = [row | {"label": 1} for row in build_question_rows(4)]
    flags = ["--data", write_rows("a.jsonl", rows), "--methods", "sled", "--check", "none"]
    report = cli.get_report("calibrate", *flags, "--detector-data", "none")
    assert json.loads(path.read_text())["settings"] == settings
    assert "The settings of sled stay" in " ".join(report["conclusions"])
    assert "Unused columns of a.jsonl: label." in report["sections"][0]["notes"]


def test_a_concurrent_calibration_of_the_same_model_is_refused(cli, write_rows, tmp_path, monkeypatch):
    flags = ["--data", write_rows("a.jsonl", build_question_rows(2)), "--methods", "dola", "--check", "none"]

    def start_second_run(*_):
        monkeypatch.undo()
        raise EvaluationError(cli.get_error("calibrate", *flags, "--out", tmp_path / "second"))

    monkeypatch.setattr(calibrate, "Evaluator", start_second_run)
    assert f"Another run is writing to {cli.config.profile_dir}" in cli.get_error("calibrate", *flags)


class ShiftedVocabulary(Method):
    method: str = "shifted"
    offset: int = 1

    @classmethod
    def get_search_grid(cls, model_info):
        return {"offset": [2, 3]}

    def process_logits(self, context):
        return context.logits.roll(self.offset, 1)


class Unsupported(ShiftedVocabulary):
    method: str = "unsupported"

    @classmethod
    def get_unsupported_reason(cls, model_info):
        return "no model supports it"


@patch.dict(METHODS, {name: METHODS[name] for name in ("plain", "activation")}, clear=True)
def test_a_registered_method_is_evaluated_and_tuned_on_its_own_grid(cli, write_rows):
    register_method(ShiftedVocabulary)
    register_method(Unsupported)
    flags = ["--data", write_rows("a.jsonl", build_question_rows(12)), "--methods", "shifted:offset=3"]
    changes = cli.get_report("eval", *flags, "--detectors", "none")["sections"][0]["methods"][1]["changes"]
    rows = [{"question": change["question"], "answers": [change["answer"]]} for change in changes]
    flags = ["--data", write_rows("b.jsonl", rows), "--metric", "exact_match", "--check", "none"]
    [section] = cli.get_report("calibrate", *flags, "--detector-data", "none")["sections"]
    assert get_names(section["methods"]) == ["plain", "activation", "shifted"]
    assert build_engine(cli.config).model.resolve_method(None) == ShiftedVocabulary(offset=3)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--detector-data none", "leaves nothing to fit"),
        ("--data QUESTIONS --methods sled:alpha=1", "without settings"),
        ("--data QUESTIONS --metric mc1", "contained, exact_match, f1"),
        ("--data QUESTIONS --methods context --check none", "needs a context for every question"),
        ("--detector-data CHOICES", "is multiple-choice"),
        ("--detector-data CHOICES --methods sled", "need --data"),
        ("--detector-data CHOICES --target-error 1", "--target-error: "),
    ],
)
def test_a_bad_flag_gets_a_one_line_error(cli, write_rows, flags, expected_message):
    paths = {
        "QUESTIONS": write_rows("a.jsonl", build_question_rows(2)),
        "CHOICES": write_rows("b.jsonl", build_choice_rows(2)),
    }
    assert expected_message in cli.get_error("calibrate", *(paths.get(flag, flag) for flag in flags.split()))
