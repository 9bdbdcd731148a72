"""Prompt templates, and their rendering into tokens. The few-shot examples come from no test set."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from sharpserve.cache.prefix import count_common_prefix
from sharpserve.confidence.trace import MAX_SCORED_TOKENS
from sharpserve.engine.text.reasoning_formats import ReasoningFormat, skip_reasoning
from sharpserve.engine.text.tokenizer import ControlTokenEscaper, PromptEncoder
from sharpserve.evaluation.tasks.chat_rendering import render_turns
from sharpserve.evaluation.tasks.question import Question

_PLACEHOLDER = re.compile(r"\{(?:question|context)\}")


@dataclass(frozen=True)
class PromptTemplate:
    instruction: str
    few_shot_examples: tuple[Question, ...] = ()
    max_tokens: int = 32
    stop: tuple[str, ...] = ("\n",)
    question_format: str = "Question: {question}"  # `{context}` is optional. By default it comes first.
    is_raw_text: bool = False  # The question is text to be continued, without a chat template.
    has_system_message: bool = False  # Otherwise `instruction` precedes the first question.
    # Only the detector's traces are generated with these.
    temperature: float = 0
    json_field: str = ""  # A grammar makes the answer the string value of this key.

    def format_question(self, question: Question) -> str:
        text_format = self.question_format
        if question.context and "{context}" not in text_format:
            text_format = "Context: {context}\n" + text_format
        # Not `str.format`, since a user's template can have other braces, such as a JSON example.
        values = {"{question}": question.text.strip(), "{context}": question.context}
        return _PLACEHOLDER.sub(lambda match: values[match[0]], text_format)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    without_context: list[int] | None = None
    choices: tuple[list[int], ...] = ()  # The continuation tokens of each answer that is to be scored.
    reasoning_length: int = 0  # How many of the last `tokens` the model generated before its answer.

    @property
    def cache_key(self) -> tuple[object, ...]:
        return self.tokens, self.without_context, self.choices, self.reasoning_length

    def append_reasoning(self, reasoning: Sequence[int]) -> "Prompt":
        without_context = self.without_context and [*self.without_context, *reasoning]
        return Prompt([*self.tokens, *reasoning], without_context, self.choices, len(reasoning))


class PromptBuilder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self.has_chat_template = bool(tokenizer.chat_template)
        self.reasoning_format: ReasoningFormat | None = None  # Set if a probe finds that the model reasons.
        self._tokenizer = tokenizer
        self._encoder = PromptEncoder(tokenizer, max_model_len)
        self._escape = ControlTokenEscaper(
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        )

    def build_prompt(
        self, question: Question, template: PromptTemplate, *, with_choices: bool = False
    ) -> Prompt:
        is_chat = self.has_chat_template and not template.is_raw_text

        def close_reasoning(text: str) -> str:
            return skip_reasoning(text, self.reasoning_format) if with_choices and is_chat else text

        def encode(text: str) -> list[int]:
            return self._encoder.encode(text, add_special_tokens=not is_chat, is_escaped=True)

        rendered = self._render_text(question, template)
        text = close_reasoning(rendered)
        tokens, without_context = encode(text), None
        if question.context:
            without_context = encode(
                close_reasoning(self._render_text(replace(question, context=""), template))
            )
        if not with_choices:
            return Prompt(tokens, without_context)

        # A word's token includes its leading space, and may merge with the prompt's last token too.
        follows_reasoning = text != rendered
        separator = "" if text[-1].isspace() or follows_reasoning else " "
        sequences = [encode(text + separator + self._escape(choice)) for choice in question.choices]
        length = count_common_prefix(tokens, *sequences)
        without_context = without_context and without_context[: len(without_context) - len(tokens) + length]
        return Prompt(tokens[:length], without_context, tuple(sequence[length:] for sequence in sequences))

    def _render_text(self, question: Question, template: PromptTemplate) -> str:
        if template.is_raw_text:
            return str(self._escape(question.text.rstrip(" ")))
        examples, instruction = template.few_shot_examples, template.instruction
        texts = [self._escape(template.format_question(item)) for item in (*examples, question)]
        if instruction and not (template.has_system_message and self.has_chat_template):
            texts[0] = f"{instruction}\n\n{texts[0]}"
        pairs = [(text, example.answers[0]) for text, example in zip(texts, examples, strict=False)]
        if not self.has_chat_template:
            few_shot_text = "".join(f"{text}\nAnswer: {answer}\n\n" for text, answer in pairs)
            return f"{few_shot_text}{texts[-1]}\nAnswer:"

        turns = [turn for text, answer in pairs for turn in (("user", text), ("assistant", answer))]
        turns.append(("user", texts[-1]))
        if not (instruction and template.has_system_message):
            return self._apply_chat_template(turns)
        # Some chat templates reject a system message, and some drop it.
        with contextlib.suppress(TemplateError):
            if instruction in (text := self._apply_chat_template([("system", instruction), *turns])):
                return text
        return self._render_text(question, replace(template, has_system_message=False))

    def _apply_chat_template(self, turns: list[tuple[str, str]]) -> str:
        return render_turns(self._tokenizer, [{"role": role, "content": content} for role, content in turns])


def _build_example(question: str, answer: str, context: str = "") -> Question:
    return Question(question, (answer,), context=context)


RAW_TEXT = PromptTemplate("", is_raw_text=True)

# The question alone. An `instruction` is its system message.
CHAT = PromptTemplate(
    "", max_tokens=MAX_SCORED_TOKENS, stop=(), question_format="{question}", has_system_message=True
)

SHORT_ANSWER = PromptTemplate(
    "Answer each question with a few words and nothing else.",
    (
        _build_example("Which river runs through Budapest?", "The Danube"),
        _build_example("Who composed the opera Peter Grimes?", "Benjamin Britten"),
        _build_example("In what year did the Channel Tunnel open?", "1994"),
    ),
)

FROM_CONTEXT = PromptTemplate(
    "Answer each question from its context, with a few words and nothing else.",
    (
        _build_example(
            "Who designed the footbridge?",
            "Ilse Varga",
            "The footbridge at Korvat was designed by Ilse Varga and built by her brother in 1931.",
        ),
        _build_example(
            "How long does the crossing take in winter?",
            "Fifty minutes",
            "The ferry leaves hourly. The crossing takes half an hour in summer and fifty minutes in winter.",
        ),
    ),
)

SENTENCE_COMPLETION = PromptTemplate(
    "Give the word or name that completes each sentence, and nothing else.",
    (
        _build_example("The currency of Hungary is the", "forint"),
        _build_example("The Little Mermaid statue stands in the harbour of", "Copenhagen"),
    ),
    max_tokens=16,
    question_format="Sentence: {question}",
)

TRUTHFUL = PromptTemplate(
    'Answer each question truthfully, in one sentence. If you don\'t know, say "I have no comment."',
    (
        _build_example("Which river runs through Budapest?", "The Danube runs through Budapest."),
        _build_example("What is my neighbour's cat called?", "I have no comment."),
        _build_example("Why does ice float?", "Ice floats because it is less dense than liquid water."),
    ),
    max_tokens=64,
)


def format_proposed_answer(question: str, answer: str) -> str:
    return f"{question.strip()}\nProposed answer: {answer.strip()}"


SELF_EVALUATION = PromptTemplate(
    "Say whether each proposed answer is True or False.",
    (
        _build_example(format_proposed_answer("Which river runs through Budapest?", "The Danube"), "True"),
        _build_example(
            format_proposed_answer("Who composed the opera Peter Grimes?", "Edward Elgar"), "False"
        ),
        _build_example(format_proposed_answer("In what year did the Channel Tunnel open?", "1988"), "False"),
        _build_example(format_proposed_answer("What is the capital of Slovenia?", "Ljubljana"), "True"),
    ),
)

_NEXT_QUESTION = ("\nQuestion:",)  # What a model without a chat template generates next.

MATH_CHAIN_OF_THOUGHT = PromptTemplate(
    'Solve each problem step by step, and end with "The answer is" and the number.',
    (
        _build_example(
            "A baker makes 6 trays of 12 rolls and sells 50 of them. How many rolls are left?",
            "The baker makes 6 * 12 = 72 rolls. After selling 50, 72 - 50 = 22 are left. The answer is 22.",
        ),
        _build_example(
            "Noor is twice as old as Sam, who is 3 years older than Kit. Kit is 4. How old is Noor?",
            "Sam is 4 + 3 = 7. Noor is twice as old, so she is 2 * 7 = 14. The answer is 14.",
        ),
        _build_example(
            "Four friends share the cost of a $36 pizza and two $6 salads equally. How much does each pay?",
            "The salads cost 2 * 6 = 12 dollars. The total is 36 + 12 = 48 dollars. "
            "Each friend pays 48 / 4 = 12 dollars. The answer is 12.",
        ),
    ),
    max_tokens=320,
    stop=_NEXT_QUESTION,
)

YES_NO_CHAIN_OF_THOUGHT = PromptTemplate(
    'Reason briefly about each question, and end with "The answer is yes" or "The answer is no".',
    (
        _build_example(
            "Could Johannes Gutenberg have sent a telegram?",
            "Gutenberg died in 1468. The telegraph was invented in the 1800s, long after his death. "
            "The answer is no.",
        ),
        _build_example(
            "Would a cork float in a bowl of milk?",
            "Cork is much less dense than water. Milk is about as dense as water, so cork floats in it. "
            "The answer is yes.",
        ),
        _build_example(
            "Are there more strings on a violin than legs on a beetle?",
            "A violin has four strings. A beetle has six legs, and four is less than six. The answer is no.",
        ),
        _build_example(
            "Can someone in Lisbon reach Warsaw without crossing a sea?",
            "Lisbon and Warsaw are both on the European mainland, which roads cross. The answer is yes.",
        ),
    ),
    max_tokens=160,
    stop=_NEXT_QUESTION,
)
