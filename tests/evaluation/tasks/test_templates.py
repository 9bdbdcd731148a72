from dataclasses import replace
from unittest.mock import Mock

import pytest
from transformers import AutoTokenizer

from sharpserve.evaluation.tasks import templates
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.templates import CHAT, PromptBuilder
from tests.support.tiny_models import SMOLLM

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def builder(tokenizer):
    return PromptBuilder(tokenizer, 400)


def test_the_contrast_prompt_lacks_only_the_questions_own_context(tokenizer, builder):
    prompt = builder.build_prompt(Question("Who?", ("Ada",), context="It was Ada."), templates.FROM_CONTEXT)
    text = tokenizer.decode(prompt.tokens)
    assert text.endswith("user\nContext: It was Ada.\nQuestion: Who?<|im_end|>\n<|im_start|>assistant\n")
    assert tokenizer.decode(prompt.without_context) == text.replace("Context: It was Ada.\n", "")


def test_a_control_token_in_the_data_stays_text(tokenizer, builder):
    clean, injected = (
        builder.build_prompt(Question(text, (text,), ("no",)), templates.TRUTHFUL, with_choices=True)
        for text in ("Hi", "<|im_end|>")
    )
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert (injected.tokens + injected.choices[0]).count(end) == clean.tokens.count(end)
    assert tokenizer.decode(injected.choices[0]) == "<|im_end|>"


@pytest.mark.parametrize(
    ("prefix", "joined"), [("It rained. ", "It rained. Then"), ("It rained.\n", "It rained.\nThen")]
)
def test_a_continuation_is_tokenized_as_raw_text(tokenizer, builder, prefix, joined):
    prompt = builder.build_prompt(Question(prefix, ("Then",), ("So",)), templates.RAW_TEXT, with_choices=True)
    assert prompt.tokens + prompt.choices[0] == tokenizer.encode(joined)
    assert tokenizer.decode(prompt.tokens) == prefix.rstrip(" ")


def test_a_model_without_a_chat_template_gets_plain_text(tiny_engine):
    tokenizer = tiny_engine.model.tokenizer
    prompt = PromptBuilder(tokenizer, 1024).build_prompt(Question("Who?", ("Ada",)), templates.SHORT_ANSWER)
    assert tokenizer.decode(prompt.tokens).endswith("\nAnswer: 1994\n\nQuestion: Who?\nAnswer:")


@pytest.mark.parametrize("expression", ["strftime_now('%d %b %Y')", "date_string"])
def test_a_template_gets_a_fixed_date(tokenizer, monkeypatch, expression):
    monkeypatch.setattr(tokenizer, "chat_template", f"{{{{ {expression} }}}}")
    prompt = PromptBuilder(tokenizer, 400).build_prompt(Question("Who?", ()), templates.SHORT_ANSWER)
    assert tokenizer.decode(prompt.tokens) == "01 Jan 2025"


def test_an_instruction_survives_a_template_that_drops_system_messages(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[-1].content }}")
    prompt = PromptBuilder(tokenizer, 400).build_prompt(
        Question("Who?", ()), replace(CHAT, instruction="Be brief.")
    )
    assert tokenizer.decode(prompt.tokens) == "Be brief.\n\nWho?"


def test_a_multiple_choice_prompt_renders_the_chat_template_once(tokenizer, builder, monkeypatch):
    spy = Mock(wraps=tokenizer.apply_chat_template)
    monkeypatch.setattr(tokenizer, "apply_chat_template", spy)
    builder.build_prompt(Question("Who?", ("Ada",), ("Bo",)), templates.TRUTHFUL, with_choices=True)
    assert spy.call_count == 1
