"""`eval` from the command line, on a tiny model."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from sharpserve.decoding import METHODS
from tests.evaluation.support import (
    build_choice_rows,
    build_question_rows,
    build_reading_rows,
    get_names,
)

pytestmark = pytest.mark.slow

MARKUP = "<script>alert(1)</script>[red]"


def test_eval_runs_the_methods_that_each_data_set_supports(cli, write_rows):
    files = {"a": build_question_rows(3), "b": build_reading_rows(3), "c": build_choice_rows(2)}
    flags = [
        argument for name, rows in files.items() for argument in ("--data", write_rows(f"{name}.jsonl", rows))
    ]
    closed_book, reading, choice = cli.get_report("eval", *flags)["sections"]
    common_methods = [name for name in METHODS if name not in ("context", "iti", "rerank", "grounded")]
    assert [get_names(section["methods"]) for section in (closed_book, reading, choice)] == [
        common_methods,
        [name for name in METHODS if name not in ("iti", "rerank", "grounded")],
        [*common_methods, "entropy_only"],
    ]
    assert closed_book["metrics"] == ["contained", "exact_match", "f1"]
    assert choice["metrics"] == ["mc1", "mc2", "mc3"]
    assert all(0 < method["mean_tokens"] <= 4 for method in closed_book["methods"])
    assert "activation_dola" in cli.last_result.stdout


def test_the_report_counts_and_shows_improvements_and_regressions(cli, write_rows):
    rows = [{"question": f"{MARKUP} {n}?", "answer": "none"} for n in range(16)]
    flags = ["--methods", "dola:layers=[1,2],ndad:masked_only=true", "--max-tokens", 8]
    [section] = cli.get_report("eval", "--data", write_rows("a.jsonl", rows), *flags)["sections"]
    assert get_names(section["methods"]) == ["plain", "dola:layers=[1,2]", "ndad:masked_only=true"]
    assert section["methods"][1]["settings"]["layers"] == [1, 2]

    # Random weights answer nothing correctly, so their own responses become the reference answers.
    changes = [
        change
        for change in section["methods"][1]["changes"]
        if all(any(map(str.isalnum, change[side])) for side in ("plain", "answer"))
    ]
    rows = [
        {"question": change["question"], "answers": [change[side]]}
        for change, side in zip(changes[:3], ("answer", "answer", "plain"), strict=True)
    ]
    name = "<b>\x1b[31m[red].jsonl"
    [section] = cli.get_report("eval", "--data", write_rows(name, rows), *flags)["sections"]
    plain, dola, _ = (method["metrics"]["exact_match"] for method in section["methods"])
    assert (plain["score"], dola["score"]) == pytest.approx((1 / 3, 2 / 3))
    comparison = dola["versus_plain"]
    assert (comparison["fixed"], comparison["broken"], comparison["verdict"]) == (2, 1, "unclear")
    difference = comparison["difference"]
    assert difference["low"] < 0 < difference["mean"] < difference["high"]

    html = cli.html_path.read_text()
    assert "&lt;script&gt;alert(1)" in html
    assert ">improved</td>" in html
    assert "<svg" in html
    assert not any(text in html for text in ("<script", "<b>\x1b", "src=", "href="))
    assert "<b>\\x1b[31m[red].jsonl" in cli.last_result.stdout
    assert "\x1b" not in cli.last_result.output
    assert len(list(cli.output_directory.glob("eval-*.json"))) == 2


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--methods", "sledge"], "'sledge' is unknown. The methods are: plain, "),
        (["--methods", "sled:alpha=high"], "sled:alpha=high: alpha: "),
        (["--methods", "iti"], "Run `sharpserve calibrate MODEL"),
        (["--methods", "context"], "needs a context for every question"),
        (["--methods", "entropy_only"], "only ranks given choices"),
        (["--limit", "0"], "--limit: "),
    ],
)
def test_a_bad_flag_gets_a_one_line_error(cli, write_rows, flags, expected_message):
    data = write_rows("a.jsonl", build_question_rows(2))
    assert expected_message in cli.get_error("eval", "--data", data, *flags)


def test_serving_needs_nothing_from_the_eval_extra_and_eval_reports_it():
    program = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "openai", "scipy", "sklearn", "threadpoolctl"]))
import sharpserve.server.app, sharpserve.server.lifecycle
from sharpserve.cli import app
app(["eval", "--data", "no-such-file"])
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root)
    assert result.returncode == 1
    assert "needs the eval extra" in result.stderr


def test_a_full_disk_while_writing_the_report_gets_one_line(cli, write_rows, monkeypatch):
    flags = ["--data", write_rows("a.jsonl", build_question_rows(2)), "--methods", "plain"]

    def open_on_full_disk(path, mode="r", *arguments, open_file=Path.open, **options):
        file = open_file(path, mode, *arguments, **options)
        if path.suffix == ".tmp":
            with file:
                file.write(b'{"partial')
            raise OSError(errno.ENOSPC, "No space left on device")
        return file

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        error = cli.get_error("eval", *flags)
    assert f"Can't write to {cli.output_directory}: No space left on device" in error
    assert cli.get_report("eval", *flags)["sections"][0]["questions"] == 2
