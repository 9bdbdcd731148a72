"""JSON extractions with planted wrong fields."""

import json

from benchmarks.grounding import json_fields
from benchmarks.grounding.common import read_rows, write_rows


def test_exactly_the_replaced_values_are_labelled(tmp_path):
    questions = [
        {"context": f"Gate {n} is {n}1 m by {n}2 m.", "question": question, "answers": [f"{n}{digit} m"]}
        for n in range(1, 13)
        for digit, question in enumerate(("How wide?", "How tall?"), 1)
    ]
    records = [
        {
            "task": "data2txt",
            "source_id": str(n),
            "split": "fit" if n < 3 else "test",
            "context": str(
                {"name": f"Inn {n}", "has": {"pool": n % 2 == 0, "bar": None, "sign": ""}, "review_info": []}
            ),
        }
        for n in range(6)
    ]
    paths = [tmp_path / name for name in ("questions.jsonl", "records.jsonl", "output.jsonl")]
    write_rows(paths[0], questions)
    write_rows(paths[1], records)
    json_fields.main(*paths)
    rows = read_rows(paths[2])
    assert len(rows) == 2 * (12 + 6)
    for correct, planted in zip(rows[::2], rows[1::2], strict=True):
        expected, actual = json.loads(correct["response"]), json.loads(planted["response"])
        changed = [json.dumps(value).strip('"') for key, value in actual.items() if value != expected[key]]
        assert [planted["response"][start:end] for start, end in planted["spans"]] == changed != []
        assert correct["spans"] == []
