"""Removes the context from a prompt, to build the contrast prompt of a method that requires one."""

from collections.abc import Sequence

from sharpserve.errors import InvalidRequestError
from sharpserve.server.inputs.decoding import DecodingConfig
from sharpserve.server.schemas.chat import Message

_PARAM = "decoding.context"
_CONTEXT_ROLES = ("system", "developer", "tool")


def remove_context_from_texts(texts: Sequence[str], decoding: DecodingConfig) -> list[str]:
    if not decoding.context:
        raise _build_missing_context_error(decoding, f"Give the prompt's context in {_PARAM}.")
    for index, passage in enumerate(decoding.context):
        if not any(passage in text for text in texts):
            raise InvalidRequestError(f"{_PARAM}[{index}] isn't in the prompt. Quote it exactly.", _PARAM)
    # Longest first: once a substring of a passage is removed, the passage no longer matches.
    for passage in sorted(decoding.context, key=len, reverse=True):
        texts = [text.replace(passage, "") for text in texts]
    return list(texts)


def remove_context_from_messages(messages: Sequence[Message], decoding: DecodingConfig) -> list[Message]:
    """Keeps emptied messages, or a template would insert its default system prompt."""
    if decoding.context:
        texts = remove_context_from_texts([message.text for message in messages], decoding)
    elif any(message.text for message in messages if message.role in _CONTEXT_ROLES):
        texts = ["" if message.role in _CONTEXT_ROLES else message.text for message in messages]
    else:
        advice = f"Put the context in a system or tool message, or quote it in {_PARAM}."
        raise _build_missing_context_error(decoding, advice)
    return [
        message.model_copy(update={"content": text, "refusal": None})
        for message, text in zip(messages, texts, strict=True)
    ]


def _build_missing_context_error(decoding: DecodingConfig, advice: str) -> InvalidRequestError:
    return InvalidRequestError(f"The {decoding.method.method} method has nothing to remove. {advice}", _PARAM)
