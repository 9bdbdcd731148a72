import pytest

from sharpserve.evaluation.tasks.registry import TASKS
from tests.evaluation.support import (
    build_half_correct_rows,
    get_names,
)

pytestmark = pytest.mark.slow


def test_eval_compares_confidence_with_the_papers_baselines(cli, tiny_engine, write_rows):
    rows = build_half_correct_rows(tiny_engine, 8, TASKS["counterfact"])
    flags = ["--data", write_rows("counterfact.jsonl", rows), "--methods", "plain"]
    assert cli.get_report("eval", *flags, "--detectors", "none")["detection"] == []
    [free] = cli.get_report("eval", *flags)["detection"]
    report = cli.get_report("eval", *flags, "--detectors", "all")
    [full] = report["detection"]
    expensive = ["self-evaluation", "log-probability with DoLa", "subject activation"]
    assert get_names(full["detectors"]) == [*get_names(free["detectors"]), *expensive]
    assert full["right"] / 8 == report["sections"][0]["methods"][0]["metrics"]["contained"]["score"]
    assert full["calibrated"] == 0
    assert cli.html_path.read_text().count("<polyline") == len(full["detectors"]) == 9
    assert "subject activation" in cli.last_result.stdout
