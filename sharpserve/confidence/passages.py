"""Detects whether a prompt supplies a passage on its question, from the words alone.

A detector fitted on recall is not valid for reading comprehension. Hidden states separate the two too
unreliably, so this test is lexical. It favors false positives, which only set `calibrated` to false.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_MAX_CONTENT_WORDS = 30  # A longer turn is a passage, whatever it is about.
_MIN_FACT_CONTENT_WORDS = 6  # So is a statement of this length with a name or a number in it.
_STEM_LENGTH = 5
_WORD = re.compile(r"\w+")
_SENTENCE_BOUNDARY = re.compile(
    r"""\n
    | (?<!\b[A-Z]) (?<!\b(?:Mr|Ms|Dr|St|Mt|No|Jr|vs)) (?<!\bMrs) [.!] (?=["'\u201d\u2019)]*\s)
    | (?<=\?) ["')]*\s
    | [\u3002\uff01]""",
    re.VERBOSE,
)
_QUESTION = re.compile(
    r"^\W*(?:\w+: )?(?:who|whom|whose|what|which|when|where|why|how)\b|\?\W*$", re.IGNORECASE
)
_SECOND_PERSON = re.compile(r"\byour?\b", re.IGNORECASE)
_STOP_WORDS = frozenset(
    _WORD.findall(
        """a about after all also am an and any are as at be been before but by can could did do does each for
        from had has have he her his how i if in into is it its just me my no not of on one only or our please
        s she so t tell than that the their them then there these they this those to was we were what when
        where which who whom whose why will with would you your answer question reply word words sentence name
        named system user assistant model think"""
    )
)


class _Sentence(NamedTuple):
    stems: frozenset[str]  # Of its content words.
    entities: frozenset[str]  # Those of them that are numbers, or capitalized after the first word.
    is_question: bool
    addresses_model: bool  # As a persona or an instruction does.


def has_passage(turns: Sequence[str], answer: str) -> bool:
    """`turns` is the prompt's text, split at its control tokens."""
    # Role and channel names form turns of a single word.
    parsed_turns = [_split_sentences(turn) for turn in turns if len(_WORD.findall(turn)) > 1]
    *earlier_turns, final_turn = [turn for turn in parsed_turns if turn] or [[]]
    if not final_turn:
        return False
    question = next((sentence for sentence in reversed(final_turn) if sentence.is_question), final_turn[-1])
    other_sentences = [sentence for sentence in final_turn if sentence is not question]
    if _is_long(final_turn) or any(
        other.entities or other.stems & question.stems for other in other_sentences
    ):
        return True
    answer_stems = _get_entities(answer) - question.stems or _get_stems(answer) - question.stems
    return any(_is_relevant(turn, question, answer_stems) for turn in (*earlier_turns, other_sentences))


def _is_relevant(turn: list[_Sentence], question: _Sentence, answer_stems: frozenset[str]) -> bool:
    # Few-shot questions resemble the question. A tool's result comes last, and follows its question.
    statements = [sentence for sentence in turn if not (sentence.is_question and question.is_question)]
    stems = {stem for sentence in statements for stem in sentence.stems}
    entities = {stem for sentence in statements for stem in sentence.entities}
    shared_stems = stems & question.stems
    is_on_topic = len(shared_stems) >= min(2, len(question.stems)) or shared_stems & (
        entities | question.entities
    )
    states_fact = any(
        sentence.entities and len(sentence.stems) >= _MIN_FACT_CONTENT_WORDS and not sentence.addresses_model
        for sentence in statements
        if not sentence.is_question
    )
    return bool(is_on_topic or states_fact or stems & answer_stems or (entities and _is_long(statements)))


def _is_long(sentences: list[_Sentence]) -> bool:
    return sum(len(sentence.stems) for sentence in sentences) > _MAX_CONTENT_WORDS


def _split_sentences(text: str) -> list[_Sentence]:
    sentences = (
        _Sentence(
            _get_stems(part),
            _get_entities(part),
            bool(_QUESTION.search(part)),
            bool(_SECOND_PERSON.search(part)),
        )
        for part in _SENTENCE_BOUNDARY.split(text)
    )
    return [sentence for sentence in sentences if sentence.stems]


def _get_stems(text: str) -> frozenset[str]:
    words = _WORD.findall(text.casefold())
    return frozenset(word.removesuffix("s")[:_STEM_LENGTH] for word in words if word not in _STOP_WORDS)


def _get_entities(text: str) -> frozenset[str]:
    words = enumerate(_WORD.findall(text))
    return _get_stems(
        " ".join(word for index, word in words if word[0].isdigit() or (index and word[0].isupper()))
    )
