"""`rerank` and calibrated scores over HTTP, with the real model's shipped detector."""

import json

import pytest

from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    CONFIDENCE,
    TOOLS,
    build_user_messages,
    join_deltas,
    parse_error,
)
from tests.support.server_process import is_idle, wait_until

QUESTION = "Who wrote Middlemarch?"
RERANK = {"decoding": {"method": "rerank", "branch_below": 1.0}, "temperature": 0}


def test_it_is_listed_only_with_a_detector(real_client, scripted_client):
    assert f"{real_client.model}:rerank" in [model.id for model in real_client.sdk.models.list()]
    assert "scripted:rerank" not in [model.id for model in scripted_client.sdk.models.list()]
    assert (
        "calibrate"
        in parse_error(scripted_client.post(CHAT, messages=build_user_messages("a"), decoding="rerank"))[
            "message"
        ]
    )


def test_every_route_returns_the_selected_candidate(real_client):
    response = real_client.create_chat(QUESTION, **RERANK, max_tokens=12, confidence=True, logprobs=True)
    [choice] = response.choices
    text = choice.message.content
    assert "".join(entry["token"] for entry in choice.confidence["tokens"]) == text
    assert "".join(entry.token for entry in choice.logprobs.content) == text
    assert response.usage.completion_tokens == len(choice.logprobs.content) + (choice.finish_reason == "stop")
    assert join_deltas(real_client.stream_chat(QUESTION, **RERANK, max_tokens=12, n=2), index=1) == text
    assert real_client.create_response(QUESTION, **RERANK, max_output_tokens=12).output_text == text
    abstention = real_client.create_chat(QUESTION, **RERANK, max_tokens=12, min_confidence=1).choices[0]
    assert abstention.message.content is None
    assert abstention.confidence["score"] == pytest.approx(choice.confidence["score"], abs=1e-3)
    wait_until(lambda: is_idle(real_client.url))


def test_candidates_follow_the_tool_grammar(real_client):
    [choice] = real_client.create_chat(
        "Is it warm in Oslo?", **RERANK, tools=TOOLS, tool_choice="required"
    ).choices
    assert json.loads(choice.message.tool_calls[0].function.arguments)["city"] in ("Paris", "Oslo")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_is_scored_as_under_plain(real_client, max_tokens):
    body = {"prompt": "The sky is blue", "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reranked, plain = (
        real_client.post_json(COMPLETIONS, **body, decoding=method)["choices"][0]["logprobs"][
            "token_logprobs"
        ][1:4]
        for method in ("rerank", "plain")
    )
    assert reranked == pytest.approx(plain, abs=1e-3)


def test_a_short_factual_answer_gets_a_calibrated_score(real_client):
    messages = [
        *build_user_messages(QUESTION),
        {"role": "assistant", "content": "Middlemarch was written by George Eliot."},
    ]
    response = real_client.post_json(CONFIDENCE, messages=messages, decoding="rerank")
    assert (response["calibrated"], response["decoding"]["method"]) == (True, "plain")
