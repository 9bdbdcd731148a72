"""The `confidence` field of a response, and abstention below `min_confidence`."""

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.text.detokenizer import TokenBytesTable
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.logprobs import clamp_logprob, format_token
from sharpserve.server.outputs.token_alignment import TokenTextAligner
from sharpserve.server.serialization import Json


def serialize_token_stats(
    token_id: int | None, token_bytes: bytes, stats: TokenStats, *, is_changed: bool = False
) -> Json:
    return {
        "id": token_id,
        "token": format_token(token_bytes),
        "bytes": list(token_bytes),
        "logprob": clamp_logprob(stats.logprob),
        "contextual_entropy": stats.contextual_entropy,
        "score": stats.score,
        "changed": is_changed,
    }


def serialize_confidence(confidence: Confidence | None) -> Json:
    """Empty until the output has finished."""
    return {"score": confidence.score, "calibrated": confidence.calibrated} if confidence else {}


class ConfidenceRenderer:
    """One choice's `confidence`, by delta. The entries' bytes concatenate to the generated text."""

    def __init__(self, table: TokenBytesTable, request: EngineRequest) -> None:
        self._aligner = TokenTextAligner(table, request)

    def render_delta(self, delta: CompletionOutput) -> Json | None:
        """None if `delta` adds nothing."""
        entries = [
            serialize_token_stats(
                None if is_truncated else token.id,
                token_bytes,
                token.token_stats,
                is_changed=token.is_changed,
            )
            for token, token_bytes, _, is_truncated in self._aligner.align_tokens(delta)
            if token_bytes and token.token_stats
        ]
        fields = serialize_confidence(delta.confidence)
        return fields | {"tokens": entries} if entries or fields else None


def meets_threshold(confidence: Confidence | None, min_confidence: float) -> bool:
    """Fails closed: an uncalibrated score is not a probability, so it meets no threshold."""
    return confidence is not None and confidence.calibrated and confidence.score >= min_confidence


def build_abstention(output: CompletionOutput, min_confidence: float) -> CompletionOutput:
    """Copies only the fields that are safe to send, so that a field added later can't leak."""
    confidence = output.grounding or output.confidence
    assert confidence is not None
    reason = f"its confidence, {confidence.score:.3g}, is below min_confidence, {min_confidence:g}"
    if not confidence.calibrated:
        reason = f"min_confidence needs a calibrated score, and there is none, since {confidence.reason}"
    return CompletionOutput(
        output.index,
        prompt_logprobs=output.prompt_logprobs,
        finish_reason="stop",
        confidence=output.confidence,
        grounding=output.grounding,
        refusal=output.refusal or f"The answer was withheld: {reason}.",
    )
