"""Training examples from unlabelled passages, with labels that hold by construction.

The model paraphrases some sentences of a passage, and those claims make up the answers. Each answer is paired
with several versions of the passage, and each claim's evidence is removed or changed in exactly one of them.
So the text of an answer says nothing about its label, and only its relation to the source does.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sharpserve.confidence.grounding.features import extract_stems
from sharpserve.confidence.grounding.segmentation import Span, segment_prose
from sharpserve.confidence.refusals import is_refusal
from sharpserve.engine.text.documents import Document
from sharpserve.evaluation.grounding.examples import DEFAULT_QUESTION, GroundingExample

EXAMPLES_PER_PASSAGE = 7

_PARAPHRASE_REQUEST = "Rewrite this sentence in different words, as one sentence:\n\n{}"
_SHORT_ANSWER_REQUESTS = (
    "State one fact from the document.",
    "Tell me one thing that the text says.",
    "What is one point that the source makes?",
)
_MAX_CLAIMS = 4
_SENTENCE_WORD_COUNTS = range(5, 50)
_MIN_SHARED_FRACTION = 0.4  # Of a paraphrase's stems, which its sentence must have.
_MIN_REMOVED_STEMS = 3  # Of a claim, which a removal must take out of the whole passage.

_SENTENCE_END = re.compile(r"[.!\u3002][\"'\u201d)]?\Z")
_NUMBER_OR_NAME = re.compile(r"\b\d+\b|(?<=[a-z,] )[A-Z][a-z]+(?: [A-Z][a-z]+)*\b")
_LAST_CLAUSE = re.compile(r"(?<=.{30})(?:[,;]| -| and| but| because| after| while| which) [^,;]+(?=[.!]\Z)")


class _Claim(NamedTuple):
    text: str
    evidence: Span
    replacement: str  # The text of `evidence` in the version that doesn't support the claim.


def build_contrast_examples(
    passages: Sequence[str], generate_texts: Callable[[list[str]], list[str]], seed: int
) -> list[GroundingExample]:
    """`generate_texts` returns the model's response to each user message."""
    generators = [random.Random(f"{seed} {passage}") for passage in passages]
    sentences = list(map(_sample_sentences, passages, generators))
    requests = [_PARAPHRASE_REQUEST.format(span.text) for spans in sentences for span in spans]
    responses = iter(generate_texts(requests))
    names = sorted({value for text in passages for value in _NUMBER_OR_NAME.findall(text) if value.istitle()})
    examples: list[GroundingExample] = []
    for passage, spans, generator in zip(passages, sentences, generators, strict=True):
        claims = [_build_claim(passage, span, next(responses), names, generator) for span in spans]
        examples += _build_passage_examples(passage, list(filter(None, claims)), generator)
    return examples


def _sample_sentences(passage: str, generator: random.Random) -> list[Span]:
    spans = [
        span
        for span in segment_prose(passage)
        if len(extract_stems(span.text)) in _SENTENCE_WORD_COUNTS and _SENTENCE_END.search(span.text)
    ]
    return sorted(generator.sample(spans, min(len(spans), _MAX_CLAIMS)))


def _parse_paraphrase(response: str, sentence: str) -> str | None:
    """None unless it is one reworded sentence with no new number or name."""
    if len(spans := segment_prose(response)) != 1:
        return None
    text, sentence_stems = spans[0].text, extract_stems(sentence)
    stems = extract_stems(text)
    is_valid = (
        _SENTENCE_END.search(text)
        and stems != sentence_stems
        and sum(stem in sentence_stems for stem in stems) >= _MIN_SHARED_FRACTION * len(stems)
        and all(_contains_value(sentence, value) for value in _NUMBER_OR_NAME.findall(text))
        and not is_refusal(text)
    )
    return text if is_valid else None


def _contains_value(text: str, value: str) -> bool:
    return re.search(rf"\b{value}\b", text, re.IGNORECASE) is not None


def _build_claim(
    passage: str, evidence: Span, response: str, names: Sequence[str], generator: random.Random
) -> _Claim | None:
    """None if every edit of `evidence` could leave the claim supported by the other sentences."""
    paraphrase = _parse_paraphrase(response, evidence.text)
    text, other_text = paraphrase or evidence.text, f"{passage[: evidence.start]} {passage[evidence.end :]}"
    replacements = []
    values = [
        value
        for value in _NUMBER_OR_NAME.findall(evidence.text)
        if _contains_value(text, value) and not any(word in other_text for word in value.split())
    ]
    if values and (new_value := _change_value(value := generator.choice(values), passage, names, generator)):
        replacements.append(re.sub(rf"\b{value}\b", new_value, evidence.text))
    # Removing the evidence of a verbatim sentence would only teach the probes to detect copying.
    if paraphrase:
        evidence_stems = set(extract_stems(text)) & set(extract_stems(evidence.text))
        replacements += [
            remainder
            for remainder in ("", _LAST_CLAUSE.sub("", evidence.text))
            if len(evidence_stems - set(extract_stems(f"{other_text} {remainder}"))) >= _MIN_REMOVED_STEMS
        ]
    return _Claim(text, evidence, generator.choice(replacements)) if replacements else None


def _change_value(value: str, passage: str, names: Sequence[str], generator: random.Random) -> str | None:
    """A number with another leading digit (a year: another decade), or a name from another passage."""
    if value.isdecimal():
        index = 2 if re.fullmatch(r"[12]\d{3}", value) else 0
        digit = generator.choice([digit for digit in "123456789" if digit != value[index]])
        return value[:index] + digit + value[index + 1 :]
    candidates = generator.sample(names, min(len(names), 20))
    return next((name for name in candidates if not any(word in passage for word in name.split())), None)


def _build_passage_examples(
    passage: str, claims: list[_Claim], generator: random.Random
) -> Iterator[GroundingExample]:
    """The claims form two groups, and each group loses its evidence in one version of `passage`."""
    shuffled = generator.sample(claims, len(claims))
    groups = shuffled[::2], shuffled[1::2]
    answers = [(generator.choice(_SHORT_ANSWER_REQUESTS), group[:1]) for group in groups if group]
    if len(claims) > 1:
        answers.append((DEFAULT_QUESTION, claims))
        # Otherwise the fit would learn that an answer of several sentences is never supported.
        yield _build_example(passage, DEFAULT_QUESTION, claims, [])
    for unsupported_claims in groups:
        yield from (_build_example(passage, *answer, unsupported_claims) for answer in answers)


def _build_example(
    passage: str, request: str, claims: list[_Claim], unsupported_claims: list[_Claim]
) -> GroundingExample:
    source, response, ranges = passage, "", []
    for _, evidence, replacement in sorted(unsupported_claims, key=lambda claim: -claim.evidence.start):
        suffix = source[evidence.end :]
        source = source[: evidence.start] + (replacement + suffix if replacement else suffix.lstrip(" "))
    for claim in claims:
        response = f"{response} {claim.text}".lstrip()
        if claim in unsupported_claims:
            ranges.append((len(response) - len(claim.text), len(response)))
    turns, documents = [{"role": "user", "content": request}], [Document(source.strip())]
    return GroundingExample(turns, documents, response, not ranges, ranges, source_id=passage)
