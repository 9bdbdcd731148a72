"""`calibrate` and `eval` for grounding, on a tiny model."""

import json
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from sharpserve.engine.startup import build_engine, load_profile
from sharpserve.evaluation.grounding import commands, generation, ragtruth, state_store
from sharpserve.evaluation.grounding.conversations import ConversationEncoder
from sharpserve.evaluation.grounding.synthetic import build_synthetic_examples
from tests.evaluation.support import get_names

pytestmark = pytest.mark.slow


@pytest.fixture
def chat_cli(chat_cli, monkeypatch):
    examples = [replace(example, turns=example.turns[-1:]) for example in build_synthetic_examples()[:11]]
    monkeypatch.setattr(commands, "build_synthetic_examples", lambda: examples)
    return chat_cli


@pytest.fixture
def ragtruth_directory(tmp_path, monkeypatch):
    """A local server's files, which replace RAGTruth's repository."""
    (directory := tmp_path / "dataset").mkdir()
    monkeypatch.setattr("datasets.config.DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        monkeypatch.setattr(ragtruth, "_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield directory
        server.shutdown()


def write_ragtruth_files(write_rows, rows):
    sources, responses = [], []
    for index, row in enumerate(rows):
        task, source_info = [
            ("QA", {"question": "How wide?", "passages": row["context"]}),
            ("Summary", row["context"]),
            ("Data2txt", {"gate": row["context"], "toll": None}),
        ][index // 2 % 3]
        sources.append({"source_id": str(index // 2), "task_type": task, "source_info": source_info})
        responses.append(
            {
                "source_id": str(index // 2),
                "labels": [{"start": start, "end": end} for start, end in row["spans"]],
                "split": row.get("split", "train"),
                "quality": row.get("quality", "good"),
                "response": row["response"],
            }
        )
    write_rows("dataset/source_info.jsonl", sources[::2])
    write_rows("dataset/response.jsonl", responses)


def build_rows(indices, **fields):
    """In every second answer, the second sentence has a number that the context lacks."""
    return [
        {
            "context": f"Gate {index // 2} is open. It is {index // 2} m wide.",
            "response": f"Gate {index // 2} is open. It is {777 if index % 2 else index // 2} m <b>wide.",
            "spans": [[22, 25]] if index % 2 else [],
            "task": f"task {index // 2 % 2}",
            **fields,
        }
        for index in indices
    ]


def test_calibrate_stores_a_detector_that_eval_measures_on_other_answers(chat_cli, write_rows, monkeypatch):
    training_rows, test_rows = build_rows(range(44)), build_rows(range(44, 56), split="test")
    too_long = {"context": "x" * 1100, "response": "Yes.", "label": "supported"}
    file = write_rows("answers.jsonl", [*training_rows, too_long, *test_rows])
    assert "Run `sharpserve calibrate MODEL`" in chat_cli.get_error("eval", "--grounding-data", file)
    old_tensors = load_profile(chat_cli.config).tensors

    fitted = chat_cli.get_report("calibrate", "--grounding-data", file)["grounding"]
    assert (fitted["answers"], fitted["sources"], fitted["calibrated"]) == (44, 22, 44)
    assert get_names(fitted["results"])[:3] == ["answers", "spans", "answers, task 0"]
    assert fitted["notes"][1:] == [
        "Excluded: 12 in the test split.",
        "Excluded: 1 with no span, or too long for a context of 1024 tokens.",
    ]
    model = build_engine(chat_cli.config).model
    assert model.grounding_detector.answer_threshold == fitted["answer_threshold"]
    assert all(model.info.profile_tensors[key].equal(tensor) for key, tensor in old_tensors.items())

    answers, spans, *_ = chat_cli.get_report("eval", "--grounding-data", file)["grounding"]["results"]
    assert (answers["count"], answers["unsupported"], spans["count"], spans["unsupported"]) == (12, 6, 24, 6)
    assert spans["auroc"]["value"] > 0.9
    assert "<u>It is 777 m &lt;b&gt;wide.</u>" in chat_cli.html_path.read_text()
    error = chat_cli.get_error("eval", "--grounding-data", write_rows("seen.jsonl", training_rows))
    assert "Excluded: 44 used for fitting." in error

    # Other labels need no forward pass. Without spans, only the answers can be measured.
    monkeypatch.delattr(state_store, "generate_as_completed")
    rows = [row | {"hallucinated": bool(row["spans"]), "spans": None, "task": None} for row in training_rows]
    report = chat_cli.get_report("calibrate", "--grounding-data", write_rows("labels.jsonl", rows))
    assert get_names(report["grounding"]["results"]) == ["answers"]
    assert any("backed up" in line for line in report["conclusions"])


def test_a_fit_on_synthetic_answers_alone_is_not_calibrated(chat_cli, monkeypatch):
    monkeypatch.setattr(commands, "build_synthetic_examples", lambda: build_synthetic_examples()[::5])
    report = chat_cli.get_report("calibrate", "--grounding-data", "synthetic")["grounding"]
    assert (report["answers"], report["calibrated"]) == (82, 0)
    assert build_engine(chat_cli.config).model.grounding_detector.is_fitted


def test_calibrate_without_data_flags_fits_on_ragtruth_once(chat_cli, write_rows, ragtruth_directory):
    assert "Can't download RAGTruth" in chat_cli.get_error("calibrate")
    truncated_rows = build_rows(range(50, 52), quality="truncated")
    rows = [*build_rows(range(44)), *build_rows(range(44, 50), split="test"), *truncated_rows]
    write_ragtruth_files(write_rows, rows)
    fitted = chat_cli.get_report("calibrate")["grounding"]
    assert (fitted["data"], fitted["answers"], fitted["results"][1]["unsupported"]) == ("ragtruth", 44, 22)
    assert "already has a grounding detector" in chat_cli.get_output("calibrate")

    shutil.rmtree(ragtruth_directory)  # The files are cached.
    assert chat_cli.get_report("eval", "--grounding-data", "ragtruth")["grounding"]["answers"] == 6
    examples = ragtruth.download_ragtruth().examples[:6:2]
    context = "Gate {0} is open. It is {0} m wide.".format
    assert [(example.turns[0]["content"], *example.source_texts) for example in examples] == [
        ("How wide?", context(0)),
        ("Summarize the documents.", context(1)),
        ("Summarize the documents.", f"{{'gate': '{context(2)}', 'toll': None}}"),
    ]


def test_a_fit_on_documents_is_uncalibrated_and_eval_measures_own_answers(chat_cli, write_rows, monkeypatch):
    texts = [f"The gate is {n}1 m wide. It has {n}2 iron bars. {'So it is. ' * 28}" for n in range(10, 20)]
    file = write_rows("documents.jsonl", [{"text": text} for text in texts])
    monkeypatch.setattr(commands, "_MAX_PARAPHRASE_TOKENS", 2)
    report = chat_cli.get_report("calibrate", "--grounding-documents", file)["grounding"]
    assert (report["answers"], report["sources"], report["calibrated"]) == (70, 10, 0)
    with monkeypatch.context() as patch:  # A second run needs no forward pass.
        patch.delattr(generation, "generate_as_completed")
        patch.delattr(state_store, "generate_as_completed")
        assert chat_cli.get_report("calibrate", "--grounding-documents", file)["grounding"] == report

    conversations, encode_prompt = [], ConversationEncoder.encode_prompt

    def record_conversation(encoder, conversation, *arguments):
        conversations.append(conversation)
        return encode_prompt(encoder, conversation, *arguments)

    monkeypatch.setattr(ConversationEncoder, "encode_prompt", record_conversation)
    rows = [{"question": "Which?", "answer": n, "context": f"Gate {n} is open. Go in."} for n in range(6)]
    flags = ["--system-prompt", "Be brief."]
    report = chat_cli.get_report("eval", "--grounding-questions", write_rows("a.jsonl", rows), *flags)
    assert (
        "Answers to unanswerable questions: 0 correct, 3 incorrect, 0 refused."
        in report["grounding"]["notes"]
    )
    assert sum(item.documents[0].text == "Go in." for item in conversations[1:7]) == 3
    chat_cli.get_report("eval", "--grounding-data", write_rows("b.jsonl", build_rows(range(2))), *flags)
    assert {json.dumps(item.turns[:-1]) for item in conversations[1:]} == {
        '[{"role": "system", "content": "Be brief."}]'
    }


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("calibrate", ["--grounding-documents"], "needs 10 passages"),
        ("calibrate", ["--grounding-data", "synthetic", "--grounding-documents"], "not both"),
        ("eval", ["--grounding-data", "answers.jsonl", "--grounding-questions"], "not both"),
        ("eval", ["--grounding-questions"], "needs a `context` for every question"),
    ],
)
def test_unusable_documents_and_questions_are_rejected(cli, write_rows, command, flags, message):
    file = write_rows("rows.jsonl", [{"text": "It is open.", "question": "Is it?", "answer": "Yes"}])
    assert message in cli.get_error(command, *flags, file)


@pytest.mark.parametrize(
    ("command", "rows", "message"),
    [
        ("calibrate", build_rows(range(30)), "needs 20 supported and 20 unsupported answers"),
        ("calibrate", build_rows(range(44), source_id="one"), "needs 5 different sources"),
        ("calibrate", build_rows(range(44)), "need a model with a chat template"),
        ("eval", [], "answers.jsonl has no usable answer"),
    ],
)
def test_unusable_data_is_rejected(cli, write_rows, command, rows, message):
    assert message in cli.get_error(command, "--grounding-data", write_rows("answers.jsonl", rows))


def test_eval_needs_some_data(cli):
    assert "Give --data" in cli.get_error("eval")
