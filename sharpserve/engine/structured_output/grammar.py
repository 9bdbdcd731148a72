"""Constrains an output to a grammar, with llguidance."""

import itertools
import json
import math
from collections.abc import Collection
from functools import cached_property, lru_cache

import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from sharpserve.engine.structured_output.schema_validation import build_matcher
from sharpserve.engine.transfers import upload

# What each byte of a mask adds to its eight logits. Adding is vectorised on the CPU, and masked_fill isn't.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES_BY_BYTE = np.where(_BITS, 0, -math.inf).astype(np.float32)


class GrammarError(ValueError):
    """A grammar can't be compiled, or its matcher has failed."""


class GrammarCompiler:
    """Compiles Lark grammars for one tokenizer. Building it reads the whole vocabulary, so reuse it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        try:
            self._tokenizer = from_tokenizer(
                tokenizer,  # type: ignore[arg-type]
                n_vocab=max(vocab_size, len(tokenizer)),
                eos_token=sorted(eos_token_ids) or None,
            )
        except ValueError as error:
            raise GrammarError(f"this model's tokenizer can't be used with grammars ({error})") from error
        # Each control token, with the ordinary token that starts its name.
        self.control_tokens = {
            token: self.tokenize_bytes(name[:1].encode())[0]
            for name, token in tokenizer.get_added_vocab().items()
            if self._tokenizer.is_special_token(token)
        }
        self._get_matcher = lru_cache(16)(self._build_matcher)  # Agents send the same tools on every turn.

    def compile(self, lark: str) -> "LarkGrammar":
        """Returns a grammar in its initial state, for one output."""
        return LarkGrammar(lark, self._get_matcher(lark), self)

    def is_compilable(self, expansion: str) -> bool:
        """Whether a Lark expansion, such as `%json {...}`, compiles on its own."""
        grammar = LLMatcher.grammar_from_lark(f"start: {expansion}")
        return not LLMatcher.validate_grammar(grammar, self._tokenizer)

    def build_literal(self, text: str) -> str:
        """Lark for exactly `text`. A control token in it is named by id, as no string would match it."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        terms = []
        for is_special, run in itertools.groupby(tokens, self._tokenizer.is_special_token):
            if is_special:
                terms += [f"<[{token}]>" for token in run]
            else:
                terms.append(json.dumps(self._tokenizer.decode_str(list(run))))
        return " ".join(terms)

    def tokenize_bytes(self, text: bytes) -> list[int]:
        """Tokens whose bytes are `text`."""
        return self._tokenizer.tokenize_bytes(text)

    def get_token_bytes(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def _build_matcher(self, lark: str) -> LLMatcher:
        matcher = build_matcher(self._tokenizer, lark)
        if matcher.is_error():
            raise GrammarError(matcher.get_error().splitlines()[0])
        return matcher


class LarkGrammar:
    """The matcher state of one output. It implements `sharpserve.engine.request.Grammar`."""

    def __init__(self, lark: str, initial_matcher: LLMatcher, compiler: GrammarCompiler) -> None:
        self.lark = lark
        self._initial_matcher = initial_matcher  # Shared, and never advanced.
        self._compiler = compiler

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied on first use, so that a queued request holds no lexer of its own."""
        return self._initial_matcher.deep_copy()

    def apply_token_bitmask(self, logits: torch.Tensor) -> None:
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._raise_if_failed()
        penalties = _PENALTIES_BY_BYTE.take(bitmask, 0).ravel()[: logits.shape[-1]]
        # Where a schema forces text that is a control token's name, llguidance allows only that token, and
        # then rejects it. Allow the ordinary token that starts the name instead.
        token = int(penalties.argmax())
        if token in self._compiler.control_tokens and self._would_reject(token):
            penalties[token], penalties[self._compiler.control_tokens[token]] = -math.inf, 0
        logits.add_(upload(torch.from_numpy(penalties), logits.device, logits.dtype))

    def is_forced(self, token: int) -> bool:
        return self._matcher.is_stopped() or self._matcher.compute_ff_bytes().startswith(
            self._compiler.get_token_bytes(token)
        )

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():  # Only EOS follows the end.
            self._matcher.consume_token(token)
        self._raise_if_failed()

    def copy(self) -> "LarkGrammar":
        is_started = "_matcher" in vars(self)
        matcher = self._matcher.deep_copy() if is_started else self._initial_matcher
        return LarkGrammar(self.lark, matcher, self._compiler)

    def accept_bytes(self, text: bytes) -> bool:
        """Consumes text generated before the grammar was active. Returns False if it does not match."""
        # Byte by byte, since the name of a control token would be tokenized as that token.
        tokens = [token for byte in text for token in self._compiler.tokenize_bytes(bytes([byte]))]
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def _would_reject(self, token: int) -> bool:
        return not self._matcher.is_accepting() and not self._matcher.validate_tokens([token])

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():  # llguidance's own message quotes the output.
            raise GrammarError(f"The grammar can't be followed any further ({self._matcher.stop_reason()}).")
