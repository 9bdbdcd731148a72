"""Adds a request's documents to its conversation. Serving and fitting share it, so their prompts match."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

Turn = dict[str, Any]

_INSTRUCTION = "Use this information to respond:"
# SmolLM2 imitates other markup: it answers XML tags with XML tags, and "Document 1:" with "Document 2:".
_DELIMITER = '"""'


class Document(NamedTuple):
    text: str
    title: str | None = None
    id: str | None = None


def add_documents(
    turns: list[Turn], documents: Sequence[Document], tokenizer: PreTrainedTokenizerBase
) -> tuple[list[Turn], dict[str, Any]]:
    """Returns the turns and the variables for the chat template. `turns` is not modified."""
    if not documents:
        return turns, {}
    if _renders_documents(tokenizer, str(tokenizer.chat_template)):
        return turns, {"documents": _build_template_documents(documents)}
    sections = [_INSTRUCTION] + [
        "\n".join(filter(None, [_DELIMITER, document.title, document.text.strip(), _DELIMITER]))
        for document in documents
    ]
    user_indices = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not user_indices:
        index = sum(turn["role"] == "system" for turn in turns)
        return [*turns[:index], {"role": "user", "content": "\n\n".join(sections)}, *turns[index:]], {}
    # In the last user turn, so that the earlier turns stay in the prefix cache when the documents change.
    index = user_indices[-1]
    content = "\n\n".join([*sections, turns[index]["content"]])
    return [*turns[:index], turns[index] | {"content": content}, *turns[index + 1 :]], {}


def _build_template_documents(documents: Sequence[Document]) -> list[dict[str, str]]:
    return [{"title": document.title or "", "text": document.text} for document in documents]


@lru_cache(maxsize=8)
def _renders_documents(tokenizer: PreTrainedTokenizerBase, template_source: str) -> bool:
    if "documents" not in template_source:
        return False
    probe = Document("Probes the template.")
    try:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Go."}], documents=_build_template_documents([probe]), tokenize=False
        )
    except Exception:  # A template is a program, and can raise anything.
        return False
    return probe.text in str(prompt)
