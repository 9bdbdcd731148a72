"""From scheduled sequences to the rows of a forward pass, and the positions among them that need logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sharpserve.engine.backends.batch import TokenChunk
from sharpserve.engine.execution.entropy_tracker import EntropyTracker
from sharpserve.engine.execution.fork_recorder import ForkRecorder
from sharpserve.engine.sampling.state import SamplingState
from sharpserve.engine.scheduling.sequence import Sequence


@dataclass(slots=True, eq=False)
class RequestState:
    """The model runner's state for a sequence. Only the runner writes it."""

    sequence: Sequence
    sampling: SamplingState
    gathered_layers: frozenset[int]  # Read by its method, the detector or the logit lens.
    method_key: int  # Equal for requests whose methods are equal. Hashing a method takes microseconds.
    entropy: EntropyTracker | None = None
    fork_recorder: ForkRecorder | None = None  # Until it has recorded its last fork.
    method_seconds: float = 0.0


class LogitsPosition(NamedTuple):
    """A position whose logits give the token at `token_index` of a sequence."""

    state: RequestState
    token_index: int
    row: int
    contrast_row: int  # In the contrast sequence. It is `row` if that doesn't predict the token.
    draft_count: int  # The number of draft tokens that must be accepted for the position to be valid.
    is_sampled: bool  # Otherwise it scores a prompt token.


def build_chunks(state: RequestState, token_counts: list[int]) -> list[TokenChunk]:
    sequence = state.sequence
    chunks: list[TokenChunk] = []
    for token_sequence, token_count in zip(sequence.token_sequences, token_counts, strict=True):
        start = token_sequence.num_computed_tokens
        is_pending = start == len(token_sequence.tokens)
        tokens = (
            [-1 - state.sampling.slot] if is_pending else token_sequence.tokens[start : start + token_count]
        )
        tokens += sequence.draft_tokens
        base_chunk = chunks[0] if token_sequence.shares_lower_layers else None
        pages, intervention = token_sequence.pages, token_sequence.intervention
        state_slot, rotary_offset = token_sequence.state_slot, token_sequence.rotary_offset
        chunks.append(TokenChunk(tokens, start, pages, intervention, base_chunk, state_slot, rotary_offset))
    return chunks


def find_logits_positions(state: RequestState, chunks: list[TokenChunk]) -> Iterator[LogitsPosition]:
    sequence, primary, contrast = state.sequence, chunks[0], chunks[-1]
    stop = primary.start + len(primary.tokens)
    first_draft_index = stop - len(sequence.draft_tokens)
    for index in range(max(sequence.next_output_index, primary.start + 1), stop + 1):
        row = contrast_row = primary.first_row + index - 1 - primary.start
        if contrast is not primary and index >= sequence.first_paired_index:
            contrast_row = contrast.first_row + len(contrast.tokens) - 1 - (stop - index)
        draft_count = index - first_draft_index if index > first_draft_index else 0
        yield LogitsPosition(
            state, index, row, contrast_row, draft_count, index >= sequence.num_prompt_tokens
        )
