"""The benchmark of a model's own answers, with scripted outputs and entailments."""

from collections import defaultdict

from benchmarks.grounding import generate_answers, judge_answers
from benchmarks.grounding.common import read_rows, write_rows
from benchmarks.grounding.entailment import Entailment
from sharpserve.evaluation.grounding.examples import load_grounding_data

CORRECT, INVENTED, REFUSAL = "The bridge opened in 1987.", "The bridge opened in 1950.", "I don't know."


def build_output(text, score):
    return {"text": text, "score": score, "span_scores": [score], "seconds": 2.0, "is_truncated": False}


def test_grounded_runs_only_where_a_plain_span_failed(monkeypatch):
    def generate_outputs(llm, rows, decoding):
        assert rows == ["failed"]
        return [build_output(CORRECT, 0.9)]

    monkeypatch.setattr(generate_answers, "generate_outputs", generate_outputs)
    plain = [build_output(REFUSAL, 0.5), build_output(INVENTED, 0.49)]
    outputs = generate_answers.generate_grounded_outputs(
        None, ["passed", "failed"], plain, {"min_score": 0.5}, is_timed=False
    )
    assert [output["text"] for output in outputs] == [REFUSAL, CORRECT]


def test_the_report_counts_no_refusal_as_unsupported(tmp_path, monkeypatch, capsys):
    cases = [(CORRECT, 0.9, CORRECT), (INVENTED, 0.1, CORRECT), (INVENTED, 0.6, INVENTED), (REFUSAL, 0.8, "")]
    fields = {
        "task": "question",
        "system_prompt": "Be brief.",
        "context": "It opened in 1987.",
        "question": "When?",
        "answers": ["1987"],
    }
    fields |= {"is_answerable": True, "answer_threshold": 0.5, "split": "fit", "source_id": "bridge"}
    rows = [
        fields
        | {
            "outputs": {
                "plain": build_output(plain_text, score),
                "grounded": build_output(grounded_text, 1) | {"added_seconds": 0.5},
            }
        }
        for plain_text, score, grounded_text in cases
    ]
    write_rows(tmp_path / "answers.jsonl", rows)
    entailments = defaultdict(lambda: Entailment(0, 0), {(fields["context"], CORRECT): Entailment(1, 0)})
    monkeypatch.setattr(judge_answers, "compute_entailments", lambda *arguments: entailments)
    judge_answers.main(tmp_path)
    report = capsys.readouterr().out
    assert "| Unsupported, by NLI | 50% [50%, 50%] | 25% [25%, 25%] | 25% [25%, 25%] |" in report
    assert "| Correct | 25% [25%, 25%] | 50% [50%, 50%] | 25% [25%, 25%] |" in report
    assert "| Refusals | 25% [25%, 25%] | 25% [25%, 25%] | 50% [50%, 50%] |" in report
    assert "| With a verbatim sentence | 0% [0%, 0%] |" in report
    assert "by reference: 1.00 [1.00, 1.00] (2 of 4 unsupported)" in report
    assert "grounded: +25%" in report
    examples = load_grounding_data(str(tmp_path / "labelled.jsonl")).examples
    assert [example.is_supported for example in examples] == [True, False, False, True]
    assert len(read_rows(tmp_path / "answers.jsonl")) == 4
