"""From `--grounding-data` to labelled spans with hidden states. The server scores the same spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial

from sharpserve.confidence.calibration.grounding_fitting import LabelledAnswer, LabelledSpan
from sharpserve.confidence.grounding.features import SourceVocabulary
from sharpserve.confidence.grounding.segmentation import segment_json, segment_prose
from sharpserve.evaluation.grounding.examples import GroundingExample
from sharpserve.evaluation.grounding.state_store import EncodedExample, HiddenStateStore


def build_labelled_answers(
    store: HiddenStateStore, examples: Sequence[GroundingExample], title: str
) -> tuple[list[GroundingExample], list[LabelledAnswer]]:
    """Returns the examples that fit in the context and have a span, and the answer for each."""
    usable = [
        (item, spans) for item in store.encode_examples(examples) if (spans := list(_label_spans(item)))
    ]
    store.compute_missing_states([item for item, _ in usable], title)
    cluster_ids: dict[str, int] = {}
    vocabularies: dict[str, SourceVocabulary] = {}
    answers = []
    for item, spans in usable:
        example = item.example
        if (digest := example.source_digest) not in vocabularies:
            vocabularies[digest] = SourceVocabulary(example.source_texts)
        cluster_id = cluster_ids.setdefault(example.cluster_key, len(cluster_ids))
        load_states = partial(store.load_states, item)
        answers.append(
            LabelledAnswer(
                spans, example.is_supported, example.is_json, vocabularies[digest], cluster_id, load_states
            )
        )
    return [item.example for item, _ in usable], answers


def _label_spans(item: EncodedExample) -> Iterator[LabelledSpan]:
    """A span is unsupported if it overlaps a labelled range."""
    example = item.example
    response, ranges = example.response, example.unsupported_ranges
    spans = segment_json(response) if example.is_json else segment_prose(response)
    if ranges is None and len(spans) == 1:
        ranges = [(0, len(response))]
    # Some tokenizers' offsets omit leading spaces, so a token's text starts where the previous one ends.
    token_ends = [end for _, end in item.offsets]
    token_texts = [response[start:end] for start, end in zip([0, *token_ends], token_ends, strict=False)]
    token_starts = [start for start, _ in item.offsets]
    for span in spans:
        tokens = slice(bisect_right(token_ends, span.start), bisect_left(token_starts, span.end))
        is_supported = (
            None if ranges is None else all(end <= span.start or span.end <= start for start, end in ranges)
        )
        if token_texts[tokens]:
            yield LabelledSpan(span.text, token_texts[tokens], tokens, is_supported)
