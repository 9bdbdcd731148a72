"""Loads the tokenizer, with the chat template to serve."""

from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.source import ModelSource
from sharpserve.errors import StartupError


def load_tokenizer(source: ModelSource, hf_config: Any, config: EngineConfig) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(
        source.name, config=hf_config, trust_remote_code=config.trust_remote_code, **source.hub_options
    )
    tokenizer.clean_up_tokenization_spaces = False  # It would delete generated spaces before punctuation.
    if config.chat_template:
        tokenizer.chat_template = config.chat_template
        if error := _find_syntax_error(tokenizer):
            reason = str(error.message).rstrip(".")
            raise StartupError(f"--chat-template has a syntax error in line {error.lineno}: {reason}.")
    elif not tokenizer.chat_template:  # A multimodal checkpoint may store it only for its processor.
        tokenizer.chat_template = (source.fetch_optional_json("chat_template.json") or {}).get(
            "chat_template"
        )
    return tokenizer


def _find_syntax_error(tokenizer: Any) -> TemplateSyntaxError | None:
    with suppress(Exception):  # A valid template may reject this conversation.
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except TemplateSyntaxError as error:
            return error
    return None
