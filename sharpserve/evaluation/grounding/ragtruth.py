"""Downloads RAGTruth (Niu et al. 2024): responses of six models, with spans that its annotators labelled."""

from pathlib import Path

from sharpserve.engine.text.documents import Document
from sharpserve.evaluation.grounding.examples import DEFAULT_QUESTION, GroundingData, GroundingExample
from sharpserve.evaluation.tasks.columns import Row
from sharpserve.evaluation.tasks.loading import DownloadError, read_json_rows

RAGTRUTH = "ragtruth"

_COMMIT = "c103204b9ce28d6bbad859304bf30de72b8ed8fe"
_BASE_URL = f"https://raw.githubusercontent.com/ParticleMedia/RAGTruth/{_COMMIT}/dataset"


def download_ragtruth() -> GroundingData:
    """Omits truncated responses and incorrect refusals, as its authors' baseline does."""
    sources = {row["source_id"]: row for _, row in read_json_rows(_download_file("source_info.jsonl"))}
    examples = [
        _build_example(row, sources[row["source_id"]], line_number)
        for line_number, row in read_json_rows(_download_file("response.jsonl"))
        if row["quality"] == "good"
    ]
    return GroundingData(RAGTRUTH, examples, ("RAGTruth is by Niu et al. 2024.",))


def _download_file(name: str) -> Path:
    """Into the cache of `datasets`. The commit is pinned, so a cached file needs no request."""
    import datasets  # It takes seconds to import, and files don't need it.

    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(use_etag=False))
    try:
        return Path(manager.download(f"{_BASE_URL}/{name}"))
    except Exception as error:  # It raises a dozen exception types, with no common base.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise DownloadError(
            f"Can't download RAGTruth ({cause}). Check the network, or fit offline with "
            "--grounding-documents PATH or --grounding-data FILE."
        ) from error


def _build_example(row: Row, source: Row, line_number: int) -> GroundingExample:
    context, question = source["source_info"], DEFAULT_QUESTION
    if source["task_type"] == "QA":
        context, question = context["passages"], context["question"]
    ranges = [(label["start"], label["end"]) for label in row["labels"]]
    return GroundingExample(
        [{"role": "user", "content": question}],
        [Document(str(context))],  # The models saw a Data2txt record as a Python literal too.
        row["response"],
        not ranges,
        ranges,
        str(row["source_id"]),
        source["task_type"].lower(),
        row["split"],
        line_number,
    )
