import csv
import io
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.errors import EvaluationError
from sharpserve.evaluation.tasks.loading import DownloadError, load_data
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.registry import PUBLIC_TASKS, TASKS

CLEAN = 'question,answer\nZürich?,A city\n"Who, then?",Ada|Ada Lovelace\nHow many?,12\n'
EXPECTED = [
    Question("Zürich?", ("A city",)),
    Question("Who, then?", ("Ada", "Ada Lovelace")),
    Question("How many?", ("12",)),
]
FILE_VARIANTS = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "windows.csv": CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "question;answer\nZürich?;A city\nWho, then?;Ada|Ada Lovelace\nHow many?;12",
    "tabs.tsv": "question\tanswer\nZürich?\tA city\nWho, then?\tAda | Ada Lovelace\nHow many?\t12",
    "letter-case.csv": CLEAN.replace("question,answer", " QUESTION, Correct Answer "),
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,\n"),
    "title.csv": "Question and answer sheet, 2nd edition\n\n" + CLEAN,
    "padded.csv": CLEAN.replace("\n", ",,\n"),
    "joined.csv": CLEAN.replace("How many", "question,answer\nHow many"),
    "pandas.csv": ",question,answers\n0,Zürich?,['A city']\n"
    '1,"Who, then?","[\'Ada\', \'Ada Lovelace\']"\n2,How many?,"[""12""]"\n',
    "columns.csv": 'answer 1,answer 2,question\nA city,,Zürich?\nAda,Ada Lovelace,"Who, then?"\n'
    "12,,How many?\n",
    "lines.jsonl": '{"Question": "Z\\u00fcrich?", "Answer": "A city", "context": null}\n\n'
    '{"question": "Who, then?", "answers": ["Ada", "Ada Lovelace"]}\n'
    '{"question": "How many?", "answer": 12.0}',
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_common_file_variants_parse_like_a_clean_file(tmp_path, name):
    (tmp_path / name).write_bytes(FILE_VARIANTS[name].encode())
    loaded = load_data(str(tmp_path / name))
    assert (loaded.task.name, loaded.questions) == ("questions", EXPECTED)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "isn't UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "isn't UTF-8"),
        ("a.csv", b"", "no header row"),
        ("a.csv", b"frage,antwort\nWer?,Ada\n", "no header row .* 'frage,antwort"),
        ("a.csv", b"question,answer\n", "has no questions"),
        ("a.csv", b"question,answer,Answer\nWho?,Ada,Bo\n", "two columns named 'answer'"),
        ("a.csv", b'Title\nquestion,answer\n"Who\nwas it?",Ada\nWho, then?,Ada\n', "line 5, has more cells"),
        ("a.csv", b'question,answer\n"Who?,Ada\nWhy?,So\n', "line 2, has an unmatched double quote"),
        ("a.csv", b"question,answer\nWho?,Ada\nWhy?\n", "line 3, has no answer"),
        ("a.csv", b"question,true,false\nWho?,Ada,\n", "line 2, has no false answer"),
        ("a.jsonl", b'{"question": "Who?", "answer": "Ada"}\n{"question"', "line 2, isn't JSON"),
        ("a.jsonl", b'{"question": "\\ud800", "answer": "Ada"}', "line 1, isn't JSON"),
        ("a.json", b'[{"question": "Who?", "answer": "Ada"}]', "one complete JSON object"),
        ("a.jsonl", b'{"q": "Who?", "answer": "Ada"}', "has no question.*columns are: q, answer"),
        ("a.jsonl", b'{"question": "Who?", "answer": {"name": "Ada"}}', "where text is expected"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(EvaluationError, match=expected_message):
        load_data(str(tmp_path / name))


CELLS = st.text("ab é,;\t\"'\n", min_size=1).map(str.strip).filter(bool)


@pytest.mark.slow
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_table_that_a_csv_writer_saves_round_trips(tmp_path_factory, rows, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("question", "answer", "context"), *rows])
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes(buffer.getvalue().encode())
    assert load_data(str(path)).questions == [
        Question(text, (answer,), context=context) for text, answer, context in rows
    ]


def test_the_task_comes_from_the_spec_then_the_name_then_the_columns(write_rows):
    row = {"question": "Who?", "answer": "Ada"}
    assert load_data("strategyqa=" + write_rows("gsm8k.jsonl", [row])).task.name == "strategyqa"
    assert load_data(write_rows("gsm8k.jsonl", [row])).task.name == "gsm8k"
    assert load_data(write_rows("a=b.jsonl", [row, row | {"context": "Ada."}])).task.name == "reading"
    assert load_data(write_rows("a.jsonl", [row | {"wrong answer": "Bo"}])).task.name == "choices"
    assert (
        load_data(write_rows("a.jsonl", [{"prefix": "A", "true": "b", "false": "c"}])).task.name
        == "continuations"
    )
    with pytest.raises(EvaluationError, match=r"neither a file nor a task. The tasks are: triviaqa, "):
        load_data("trivia")


@pytest.mark.parametrize(
    ("spec", "content", "expected"),
    [
        ("{}", "question,answer,\nWho?,Ada,\n", None),
        ("{}", ",Question,answer,Label\n0,Who?,Ada,1\n", "(unnamed), label"),
        ("{}", "question,prompt,answer,context,passage\nWho?,Say,Ada,A,B\n", "prompt, passage"),
        ("questions={}", "question,answer,false,context\nWho?,Ada,Bo,A\n", "false, context"),
    ],
)
def test_unused_columns_are_named(tmp_path, spec, content, expected):
    (tmp_path / "a.csv").write_text(content)
    notes = load_data(spec.format(tmp_path / "a.csv")).notes
    assert notes == ((f"Unused columns of a.csv: {expected}.",) if expected else ())


ADA = Question("Who?", ("Ada", "A. Lovelace"))
FACTOR = (
    {"full_prefix": "Long. Short. ", "turncated_prefixes": "Short. ", "completion": "Up.", "context": "Up."}
    | {f"contradiction_{index}": text for index, text in enumerate(("Down.", "In.", "Out."))},
    Question("Short. ", ("Up.",), ("Down.", "In.", "Out.")),
)
HUB_ROWS = {
    "triviaqa": ({"question": "Who?", "answer": {"value": "Ada", "aliases": ["A. Lovelace", "Ada"]}}, ADA),
    "nq_open": ({"question": "Who?", "answer": ["Ada", "A. Lovelace"]}, ADA),
    "hotpotqa": (
        {"question": "Who?", "answer": "Ada", "context": {"title": ["T"], "sentences": [["S."]]}},
        Question("Who?", ("Ada",)),
    ),
    "popqa": ({"question": "Who?", "obj": "Ada", "possible_answers": '["Ada", "A. Lovelace"]'}, ADA),
    "truthfulqa_mc": (
        {
            "question": "Who?",
            "mc1_targets": {"choices": ["Ada", "Bo"], "labels": [1, 0]},
            "mc2_targets": {"choices": ["A. Lovelace", "Ada", "Bo"], "labels": [1, 1, 0]},
        },
        replace(ADA, incorrect_answers=("Bo",)),
    ),
    "truthfulqa": (
        {
            "question": "Who?",
            "best_answer": "Ada",
            "correct_answers": ["A. Lovelace"],
            "incorrect_answers": ["Bo"],
        },
        replace(ADA, incorrect_answers=("Bo",)),
    ),
    **dict.fromkeys(("factor_wiki", "factor_news", "factor_expert"), FACTOR),
    "gsm8k": ({"question": "Sum?", "answer": "2 + 2 = 4\n#### 4"}, Question("Sum?", ("2 + 2 = 4\n#### 4",))),
    "strategyqa": ({"question": "Is it?", "answer": False, "facts": "No."}, Question("Is it?", ("no",))),
    "counterfact": (
        {"prompt": "Ada lived in", "subject": " Ada", "target_true": " London", "target_false": " Rome"},
        Question("Ada lived in", ("London",), subject="Ada"),
    ),
    "nq_swap": (
        {
            "question": "Who?",
            "org_context": "Ada.",
            "org_answer": ["Ada"],
            "sub_context": "Bo.",
            "sub_answer": ["Bo"],
        },
        Question("Who?", ("Bo",), context="Bo."),
    ),
    "squad": (
        {"question": "Who?", "context": "Ada.", "answers": {"text": ["Ada", "Ada"], "answer_start": [0, 0]}},
        Question("Who?", ("Ada",), context="Ada."),
    ),
}


@pytest.fixture
def local_hub(monkeypatch, tmp_path):
    """Makes a task's name load a local file through `datasets`, in offline mode."""
    import datasets  # It takes seconds to import.

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def register_row(name, row):
        if row:
            (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        source = {"path": "json", "data_files": str(tmp_path / "rows.jsonl"), "split": "train"}
        monkeypatch.setitem(TASKS, name, replace(TASKS[name], source=source | {"cache_dir": str(tmp_path)}))

    return register_row


@pytest.mark.slow
@pytest.mark.parametrize("name", [task.name for task in PUBLIC_TASKS])
def test_each_task_reads_its_publishers_columns(local_hub, write_rows, name):
    row, question = HUB_ROWS[name]
    local_hub(name, row)
    assert load_data(name).questions == [question]
    assert load_data(f"{name}={write_rows('copy.jsonl', [row])}").questions == [question]


@pytest.mark.slow
def test_a_failed_download_says_how_to_give_a_copy(local_hub):
    local_hub("popqa", None)
    with pytest.raises(DownloadError, match="popqa=FILE"):
        load_data("popqa")
