"""How often a score is `calibrated` when the prompt has a passage, and when it has none.

    python -m benchmarks.passages MODEL --with-contexts squad.jsonl --without-contexts triviaqa.jsonl

Rows have `question` and `answers`, and `context` in the first file. Half of the questions are scored
with their reference answer, and half with another row's. Every answer counts as complete.
"""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.offline import generate
from sharpserve.engine.startup import build_engine
from sharpserve.server.inputs.processor import InputProcessor
from sharpserve.server.inputs.scoring import process_confidence_request
from sharpserve.server.schemas.inspection import ConfidenceRequest

Messages = list[dict[str, str]]
LAYOUTS = {
    "passage, then question": [("user", "{passage}\n\n{question}")],
    "question, then passage": [("user", "{question}\n{passage}")],
    "passage in the system message": [("system", "{passage}"), ("user", "{question}")],
    "no passage": [("user", "{question}")],
}


def read_last_rows(path: Path, limit: int) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()[-limit:]]


def build_messages(layout: str, row: dict[str, Any], answer: str) -> Messages:
    """The passage is the sentence with the reference answer, the hardest size to detect."""
    sentences = re.split(r"(?<=\.) ", row.get("context", ""))
    passage = next((sentence for sentence in sentences if row["answers"][0] in sentence), sentences[0])
    turns = [(role, text.format(passage=passage, question=row["question"])) for role, text in LAYOUTS[layout]]
    return [{"role": role, "content": text} for role, text in (*turns, ("assistant", f"{answer}."))]


def count_calibrated(engine: Engine, conversations: list[Messages]) -> Counter[str]:
    processor, requests = InputProcessor(engine.model, engine.model.name), []
    for messages in conversations:
        body = ConfidenceRequest.model_validate({"messages": messages, "decoding": "plain"})
        requests.append(replace(process_confidence_request(processor, body).requests[0], return_trace=True))
    counts = Counter({"prompts": len(requests)})
    for output in generate(engine, requests):
        assert output.finished.trace is not None
        trace = replace(output.finished.trace, is_complete=True)
        traces = {"calibrated": trace, "without the passage test": replace(trace, has_passage=False)}
        for name, variant in traces.items():
            counts[name] += engine.model.detector.predict_confidence(variant).calibrated
    return counts


@torch.inference_mode()
def main(
    model: str,
    with_contexts: Annotated[Path, typer.Option()],
    without_contexts: Annotated[Path, typer.Option()],
    limit: int = 300,
) -> None:
    engine = build_engine(EngineConfig(model=model, kv_cache_tokens=16384))
    *passage_layouts, question_layout = LAYOUTS
    context_rows = read_last_rows(with_contexts, limit)
    rows_by_layout = {
        layout: context_rows[index :: len(passage_layouts)] for index, layout in enumerate(passage_layouts)
    }
    for layout, rows in (rows_by_layout | {question_layout: read_last_rows(without_contexts, limit)}).items():
        conversations = [
            build_messages(layout, row, rows[index - index % 2]["answers"][0])
            for index, row in enumerate(rows)
        ]
        print(f"{layout}: {dict(count_calibrated(engine, conversations))}", flush=True)


if __name__ == "__main__":
    typer.run(main)
