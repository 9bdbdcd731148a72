"""The ways of asking a factual question that the confidence detector is fitted on, besides the task's."""

from dataclasses import replace
from functools import partial

from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.templates import CHAT

_TERSE_HISTORY = (
    Question("What is the capital of Slovenia?", ("Ljubljana",)),
    Question("who wrote the novel middlemarch", ("George Eliot",)),
)
_CHATTY_HISTORY = (
    Question("Hi! Do you have time for a few questions?", ("Of course. What would you like to know?",)),
    Question("Which river runs through Budapest?", ("The river that runs through Budapest is the Danube.",)),
)


_build_template = partial(replace, CHAT, max_tokens=48)

CHAT_TEMPLATES = (
    CHAT,
    _build_template(
        instruction="You are a helpful assistant. Reply with the answer only.",
        few_shot_examples=_TERSE_HISTORY,
    ),
    _build_template(instruction="Answer as briefly as you can."),
    _build_template(instruction="Answer in one complete sentence."),
    _build_template(instruction="You are Pip, a cheerful tutor who enjoys sharing facts with students."),
    _build_template(few_shot_examples=_CHATTY_HISTORY),
    _build_template(question_format="Q: {question}\nPlease keep it short."),
    _build_template(instruction="You are a knowledgeable assistant.", temperature=0.7),
    _build_template(instruction='Reply in JSON, with the key "answer".', json_field="answer"),
)
