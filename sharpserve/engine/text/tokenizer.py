"""Tokenizes prompts."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from sharpserve.errors import InvalidRequestError

# A Unicode noncharacter. Inserted into a control token's name, it hides that name from the tokenizer.
_SEPARATOR = "\ufdd0"


class ControlTokenEscaper:
    """Splits the names of control tokens in a client's text, so that they are encoded as plain text."""

    def __init__(self, control_tokens: Iterable[str]) -> None:
        names = sorted(name for name in control_tokens if len(name) > 1)
        initials = re.escape("".join({name[0] for name in names}))
        # A look-ahead, so that names which overlap are all found.
        pattern = f"(?=[{initials}])(?={'|'.join(map(re.escape, names))})." if names else "(?!)"
        self._pattern = re.compile(pattern, re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        match value:
            case str():
                return self._pattern.sub(rf"\g<0>{_SEPARATOR}", value)
            case list():
                return [self(item) for item in value]
            case dict():
                return {self(key): self(item) for key, item in value.items()}
        return value


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len

    def check_text_length(self, text: str, param: str) -> None:
        """Rejects a text that exceeds `max_model_len` under any tokenization, without tokenizing it."""
        if len(text) > self._max_model_len and len(text) > self._max_model_len * self._max_token_length:
            message = (
                f"This model's maximum context length is {self._max_model_len} tokens. The prompt has "
                f"{len(text)} characters, which exceeds that limit. Shorten it."
            )
            raise InvalidRequestError(message, param, "context_length_exceeded")

    def encode(self, text: str, *, add_special_tokens: bool, is_escaped: bool = False) -> list[int]:
        """`is_escaped` means that `text` may contain output of a `ControlTokenEscaper`."""
        tokens: list[int]
        if is_escaped and _SEPARATOR in text:
            tokenizer = self._unescaping_tokenizer
            tokens = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        else:
            tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        has_double_bos = add_special_tokens and tokens[:2] == [self._tokenizer.bos_token_id] * 2
        return tokens[1:] if has_double_bos and self._adds_bos else tokens

    @cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _adds_bos(self) -> bool:
        return bool(self._tokenizer.encode("a")[0] == self._tokenizer.bos_token_id)

    @cached_property
    def _unescaping_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer that removes `_SEPARATOR`, but only after matching control tokens."""
        if not self._tokenizer.is_fast:
            raise InvalidRequestError(
                "This model's tokenizer can't keep a control token as text.", "messages"
            )
        spec = json.loads(self._tokenizer.backend_tokenizer.to_str())
        remove_separators = {"type": "Replace", "pattern": {"String": _SEPARATOR}, "content": ""}
        normalizers = [remove_separators, *filter(None, [spec["normalizer"]])]
        spec |= {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
        spec |= {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            token["normalized"] = False
        return Tokenizer.from_str(json.dumps(spec))
