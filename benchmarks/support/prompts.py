"""Prompt generators. Each is a function from a token count to a prompt that no cache has seen."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

PromptGenerator = Callable[[int], str]
TextOption = Annotated[
    str,
    typer.Option(
        help="Source of the prompts: a text file, a .jsonl file whose rows have a `context`, "
        "or an evaluation task with contexts, which is downloaded."
    ),
]
DEFAULT_TEXT = "squad"
CHAT_PROMPTS = (
    "Explain how vaccines train the immune system.",
    "Write a short story about a lighthouse keeper.",
    "What should I consider before buying a used car?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Plan a three-day trip to Lisbon.",
    "Why did the Western Roman Empire fall?",
)


def load_tokenizer(model: str) -> Tokenizer:
    path = Path(model) / "tokenizer.json"
    return Tokenizer.from_file(str(path) if path.exists() else hf_hub_download(model, path.name))


def find_word_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """The tokens that begin a word, by id, with their text. Byte-level BPE writes a space as Ġ."""
    return {
        token_id: f" {token[1:]}"
        for token, token_id in sorted(tokenizer.get_vocab().items())
        if token[0] in "Ġ▁" and token[1:].isascii() and token[1:].isalpha()
    }


def load_documents(source: str) -> list[str]:
    path = Path(source)
    if not path.is_file():
        from sharpserve.evaluation.tasks.loading import load_data  # The GPU benchmark needs no eval extra.

        contexts = [question.context for question in load_data(source).questions]
    elif path.suffix == ".jsonl":
        with path.open(encoding="utf-8") as lines:
            contexts = [json.loads(line).get("context") for line in lines if line.strip()]
    else:
        return [path.read_text("utf-8")]
    return [context for context in dict.fromkeys(contexts) if context]


def create_natural_prompts(model: str, source: str, seed: int | None = None) -> PromptGenerator:
    """Excerpts of the text `source`. No two have the same first token, so none share a prefix."""
    tokenizer = load_tokenizer(model)
    token_ids = tokenizer.encode("\n\n".join(load_documents(source)), add_special_tokens=False).ids
    word_tokens = find_word_tokens(tokenizer)
    word_indices = [index for index, token_id in enumerate(token_ids) if token_id in word_tokens]
    random.Random(seed).shuffle(word_indices)
    start_indices = iter({token_ids[index]: index for index in word_indices}.values())
    cyclic_ids = token_ids * 2

    def generate_prompt(token_count: int) -> str:
        start_index = next(start_indices, None)
        if start_index is None or token_count > len(token_ids):
            raise ValueError(f"{source} has too little text for another prompt of {token_count} tokens.")
        return tokenizer.decode(cyclic_ids[start_index : start_index + token_count])

    return generate_prompt


def create_random_prompts(model: str) -> PromptGenerator:
    """Only for random weights: after random words a trained model repeats itself, which favours drafts."""
    words = list(find_word_tokens(load_tokenizer(model)).values())
    return lambda token_count: "".join(random.choices(words, k=token_count))
