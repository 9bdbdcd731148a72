"""Log-probabilities in OpenAI's two layouts."""

from collections.abc import Iterable
from functools import lru_cache

from sharpserve.engine.outputs import FORBIDDEN_LOGPROB, Logprobs
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.text.detokenizer import TokenBytesTable
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.token_alignment import AlignedToken, TokenTextAligner
from sharpserve.server.serialization import Json


def clamp_logprob(logprob: float) -> float:
    return logprob if logprob > FORBIDDEN_LOGPROB else FORBIDDEN_LOGPROB  # JSON has no -inf or NaN.


def format_token(token_bytes: bytes) -> str:
    """A token's text. An incomplete character is escaped as OpenAI does, so that such tokens differ."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


@lru_cache(maxsize=2**14)
def _describe_token(table: TokenBytesTable, token_id: int, is_first: bool) -> tuple[str, list[int]]:
    """Cached, since the same few tokens recur in the top logprobs. The list is shared: don't mutate it."""
    token_bytes = table.get_bytes(token_id, is_first=is_first)
    return format_token(token_bytes), list(token_bytes)


class ChatLogprobs:
    """One choice's entries. Their bytes concatenate to the generated text."""

    def __init__(self, table: TokenBytesTable, request: EngineRequest) -> None:
        self._table = table
        self._aligner = TokenTextAligner(table, request)

    def render_entries(self, delta: CompletionOutput) -> list[Json]:
        return [self._render_entry(aligned) for aligned in self._aligner.align_tokens(delta)]

    def _render_entry(self, aligned: AlignedToken) -> Json:
        logprobs = aligned.token.logprobs
        assert logprobs is not None
        top_logprobs = []
        for token, logprob in logprobs.top:
            text, byte_values = _describe_token(self._table, token, aligned.is_first)
            top_logprobs.append({"token": text, "logprob": clamp_logprob(logprob), "bytes": byte_values})
        return {
            "token": format_token(aligned.token_bytes or self._table.get_bytes(aligned.token.id)),
            "logprob": clamp_logprob(logprobs.logprob),
            "bytes": list(aligned.token_bytes),
            "top_logprobs": top_logprobs,
        }


class CompletionLogprobs:
    """One choice's parallel lists. Every token has an entry, EOS too: lm-eval depends on it."""

    def __init__(self, table: TokenBytesTable, request: EngineRequest, prompt_length: int) -> None:
        self._table = table
        self._prompt = request.prompt
        self._skipped_ids = table.get_skipped_ids(request.sampling.skip_special_tokens)
        self._offset = prompt_length  # In characters, from the start of the prompt.

    def build_prompt_lists(self, logprobs: list[Logprobs]) -> Json:
        # The first token has no context, and so no logprob.
        return self._build_lists(self._prompt, [None, *logprobs], self._compute_prompt_offsets())

    def build_output_lists(self, delta: CompletionOutput) -> Json:
        offsets = []
        for token in delta.tokens:
            offsets.append(self._offset)
            if not token.is_stop_token and token.id not in self._skipped_ids:
                self._offset += self._count_characters(token.id)
        logprobs = [token.logprobs for token in delta.tokens]
        return self._build_lists([token.id for token in delta.tokens], logprobs, offsets)

    def _build_lists(self, tokens: list[int], logprobs: list[Logprobs | None], offsets: list[int]) -> Json:
        return {
            "tokens": [self._get_text(token) for token in tokens],
            "token_logprobs": [entry and clamp_logprob(entry.logprob) for entry in logprobs],
            "top_logprobs": [
                entry and self._index_by_text([*entry.top, (token, entry.logprob)])
                for token, entry in zip(tokens, logprobs, strict=True)
            ],
            "text_offset": offsets,
        }

    def _compute_prompt_offsets(self) -> list[int]:
        """Computed backward from the end, as the tokenizer may have put BOS or a space before the text."""
        offsets, offset = [], self._offset
        for token in reversed(self._prompt):
            offset -= self._count_characters(token)
            offsets.append(max(offset, 0))
        return offsets[::-1]

    def _index_by_text(self, top_logprobs: Iterable[tuple[int, float]]) -> dict[str, float]:
        logprobs_by_text: dict[str, float] = {}
        for token, logprob in top_logprobs:
            # If two tokens have the same text, the more probable one is kept.
            logprobs_by_text.setdefault(self._get_text(token), clamp_logprob(logprob))
        return logprobs_by_text

    def _get_text(self, token: int) -> str:
        return _describe_token(self._table, token, False)[0]

    def _count_characters(self, token: int) -> int:
        """The number of characters that start in the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._table.get_bytes(token))
