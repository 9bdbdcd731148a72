"""Which answers of a real model get a calibrated score, and so can pass `min_confidence`."""

import pytest

from tests.support.api_client import (
    CONFIDENCE,
    build_schema_format,
    build_user_messages,
)

QUESTION = "What is the capital of Peru?"
EOS_ID, SPACE_OF_ID = 2, 282


def test_an_answer_that_ends_in_eos_is_returned(real_client):
    choice = real_client.create_chat(QUESTION, temperature=0, min_confidence=0).choices[0]
    assert "Lima" in choice.message.content
    assert choice.confidence["calibrated"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"max_tokens": 1}, "cut off"),
        ({"stop": [" of"]}, "cut off"),
        ({"stop_token_ids": [SPACE_OF_ID]}, "cut off"),
        ({"min_tokens": 2, "logit_bias": {EOS_ID: 100}}, "cut off"),
        ({"response_format": build_schema_format({"enum": ["Lima", "Quito"]})}, "grammar"),
        (
            {"messages": build_user_messages("The 2031 final was won by Peru.\n\nWho won the 2031 final?")},
            "passage",
        ),
    ],
)
def test_any_other_answer_gives_an_abstention_at_every_threshold(real_client, fields, reason):
    choice = real_client.create_chat(
        QUESTION, temperature=0, min_confidence=0, **{"max_tokens": 30} | fields
    ).choices[0]
    assert (choice.message.content, choice.confidence["calibrated"]) == (None, False)
    assert reason in choice.message.refusal


@pytest.mark.parametrize(("answer", "is_calibrated"), [("Lima", True), ("The capital of", False)])
def test_a_scored_answer_is_calibrated_only_if_it_is_complete(real_client, answer, is_calibrated):
    messages = [*build_user_messages(QUESTION), {"role": "assistant", "content": answer}]
    assert real_client.post_json(CONFIDENCE, messages=messages)["calibrated"] == is_calibrated
