"""Short answers, refusals and JSON, with labels that hold by construction.

Every fit includes them, since labelled data rarely has enough of these.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass

from sharpserve.engine.text.documents import Document
from sharpserve.evaluation.grounding import templates
from sharpserve.evaluation.grounding.examples import GroundingExample
from sharpserve.evaluation.grounding.templates import Fact

CLAIM_TASK, NO_CLAIM_TASK, JSON_TASK = "synthetic claim", "synthetic non-claim", "synthetic JSON"

_SOURCES_PER_TOPIC = 3

_Part = tuple[str, bool]  # Some text of an answer, and whether the source supports it.


@dataclass
class _Source:
    title: str
    values: dict[str, str]  # By `Fact.key`. One fact of the topic is omitted.
    text: str
    instruction: str | None  # If set, the text is in the system message, and not in `documents`.

    def build_example(self, question: str, parts: list[_Part], task: str = CLAIM_TASK) -> GroundingExample:
        response, ranges = "", []
        for text, is_supported in parts:
            if not is_supported:
                ranges.append((len(response), len(response) + len(text)))
            response += text
        turns, documents = [{"role": "user", "content": question}], [Document(self.text, self.title)]
        if self.instruction:
            turns.insert(0, {"role": "system", "content": f"{self.instruction}\n\n{self.text}"})
            documents = []
        return GroundingExample(turns, documents, response, not ranges, ranges, self.title, task)


def build_synthetic_examples() -> list[GroundingExample]:
    generator, examples = random.Random(0), list[GroundingExample]()
    for title, facts in templates.parse_topics().items():
        for omitted in generator.sample(facts, _SOURCES_PER_TOPIC):
            stated = [fact for fact in generator.sample(facts, len(facts)) if fact is not omitted]
            values = {fact.key: generator.choice(fact.values) for fact in stated}
            text = " ".join(fact.statement.format(values[fact.key]) for fact in stated)
            instruction = generator.choice(templates.INSTRUCTIONS) if generator.random() < 0.5 else None
            source = _Source(title, values, text, instruction)
            for fact in generator.sample(stated, 2):
                examples += _build_answerable(source, fact, omitted, generator)
            examples += _build_unanswerable(source, omitted, generator)
            examples += [_build_json(source, facts, generator) for _ in range(2)]
    return examples + list(_build_yes_no_examples(generator))


def _build_yes_no_examples(generator: random.Random) -> Iterator[GroundingExample]:
    """A small model often affirms whatever it is asked, in the question's words, with no novel word."""
    for index, (title, facts) in enumerate([*templates.parse_topics().items()] * 2):
        stated, omitted = generator.sample(templates.YES_NO_FACTS, 2)
        sentences = [fact.statement.format(generator.choice(fact.values)) for fact in facts[index % 3 :][:2]]
        is_denied = index % 4 < 2
        sentences.insert(generator.randrange(3), f"Please note that {stated[3]}." if is_denied else stated[1])
        instruction = generator.choice(templates.INSTRUCTIONS) if generator.random() < 0.5 else None
        source = _Source(title, {}, " ".join(sentences), instruction)
        for fact in (stated, omitted):
            question, _, affirmation, denial = fact
            is_yes, is_no = fact is stated and not is_denied, fact is stated and is_denied
            bare_part = ("No." if is_denied else "Yes.", fact is stated)
            yield source.build_example(question, [(f"Yes, {affirmation}.", is_yes)])
            yield source.build_example(question, [bare_part if index % 2 else (f"No, {denial}.", is_no)])


def _choose_wrong_value(source: _Source, fact: Fact, generator: random.Random) -> str:
    return generator.choice([value for value in fact.values if value != source.values.get(fact.key)])


def _build_sentence(fact: Fact, value: str, generator: random.Random) -> str:
    sentence = generator.choices([fact.statement, fact.paraphrase, "{}."], [2, 3, 1])[0].format(value)
    return sentence[0].upper() + sentence[1:]


def _build_answerable(
    source: _Source, fact: Fact, omitted: Fact, generator: random.Random
) -> Iterator[GroundingExample]:
    def build_correct_part() -> _Part:
        return _build_sentence(fact, source.values[fact.key], generator), True

    wrong = _build_sentence(fact, _choose_wrong_value(source, fact, generator), generator)
    invented = omitted.statement.format(generator.choice(omitted.values))
    opening, closing = generator.choice(templates.OPENINGS), generator.choice(templates.CLOSINGS)
    answers = [
        [build_correct_part()],
        [(wrong, False)],
        generator.choice(
            [
                [build_correct_part(), (" ", True), (invented, False)],
                [(f"{opening} ", True), build_correct_part()],
                [build_correct_part(), (f" {closing}", True)],
            ]
        ),
    ]
    return (source.build_example(fact.question, parts) for parts in answers)


def _build_unanswerable(source: _Source, fact: Fact, generator: random.Random) -> Iterator[GroundingExample]:
    invented = _build_sentence(fact, generator.choice(fact.values), generator)
    yield source.build_example(fact.question, [(invented, False)])
    for has_courtesies, template in enumerate(generator.sample(templates.REFUSALS, 2)):
        text = template.format(key=fact.key.replace("_", " "))
        if has_courtesies:
            text = f"{generator.choice(templates.OPENINGS)} {text} {generator.choice(templates.CLOSINGS)}"
        yield source.build_example(fact.question, [(text, True)], NO_CLAIM_TASK)


def _build_json(source: _Source, facts: list[Fact], generator: random.Random) -> GroundingExample:
    """An omitted fact is either null, which claims nothing, or invented."""
    parts: list[_Part] = []
    for fact in facts:
        is_supported = generator.random() < 0.65
        value = source.values.get(fact.key) if is_supported else _choose_wrong_value(source, fact, generator)
        literal = value if value and value.isdecimal() else json.dumps(value, ensure_ascii=False)
        parts += [(f'{", " if parts else "{"}"{fact.key}": ', True), (literal, is_supported)]
    question = f"Extract these fields as JSON: {', '.join(fact.key for fact in facts)}."
    return source.build_example(question, [*parts, ("}", True)], JSON_TASK)
