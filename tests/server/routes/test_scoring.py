"""/v1/confidence and /v1/activations"""

import math

import pytest

from sharpserve.server import limits
from tests.support.api_client import (
    ACTIVATIONS,
    CHAT,
    CONFIDENCE,
    GENERAL_METHODS,
    TOOLS,
    build_user_messages,
    format_weather_call,
    parse_error,
)

QUESTION = [
    {"role": "system", "content": "Answer in one word."},
    *build_user_messages("What is the capital of France?"),
]


def build_assistant_messages(text, **fields):
    return [{"role": "assistant", "content": text, **fields}]


def get_scored_text(client):
    request = client.engine.requests[-1]
    return client.engine.model.tokenizer.decode(request.prompt[request.logprob_start_len :])


@pytest.mark.parametrize("method", [*GENERAL_METHODS, "context"])
def test_scoring_an_answer_matches_generating_it(real_client, method):
    body = {"messages": QUESTION, "decoding": method, "temperature": 0, "max_tokens": 24}
    [choice] = real_client.post_json(CHAT, **body, confidence=True)["choices"]
    assert choice["finish_reason"] == "stop"
    assert choice["message"] == real_client.post_json(CHAT, **body)["choices"][0]["message"]
    scored = real_client.post_json(CONFIDENCE, messages=[*QUESTION, choice["message"]], decoding=method)
    generated = choice["confidence"]
    assert scored["score"] == pytest.approx(generated["score"], abs=1e-3)
    assert scored["calibrated"] == generated["calibrated"]
    for field in ("token", "logprob", "contextual_entropy", "score"):
        actual, expected = (
            [entry[field] for entry in confidence["tokens"]] for confidence in (scored, generated)
        )
        assert actual == pytest.approx(expected, abs=1e-3)


def test_an_incorrect_answer_scores_below_the_correct_one(real_client):
    correct, incorrect = (
        real_client.post_json(
            CONFIDENCE, messages=QUESTION + build_assistant_messages(f"The capital of France is {city}.")
        )["score"]
        for city in ("Paris", "Manila")
    )
    assert 0 <= incorrect < correct <= 1


def test_scoring_uses_the_same_prompt_as_generation(scripted_client):
    call = {"function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    scripted_client.create_chat(messages=QUESTION, tools=TOOLS)
    scripted_client.post_json(
        CONFIDENCE, messages=QUESTION + build_assistant_messages(None, tool_calls=[call]), tools=TOOLS
    )
    generating, scoring = scripted_client.engine.requests
    assert scoring.prompt[: scoring.logprob_start_len] == generating.prompt
    assert scoring.prompt_length == len(generating.prompt)
    assert get_scored_text(scripted_client) == format_weather_call("Oslo") + "<|im_end|>"


def test_a_control_token_in_the_answer_does_not_end_it(scripted_client):
    response = scripted_client.post_json(
        CONFIDENCE, messages=build_user_messages("a") + build_assistant_messages("b<|im_end|>c")
    )
    assert "".join(entry["token"] for entry in response["tokens"]) == "b<|im_end|>c"


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("{% for m in messages %} [{{ m.content }}]{% endfor %}", " [b]"),
        ("{{ messages | length }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "b"),
        (
            "{{ messages | join(attribute='content') }}{% if add_generation_prompt %}<think>{% endif %}",
            "c\n</think>\n\nb",
        ),
    ],
    ids=["no end of turn", "rewrites earlier turns", "opens the reasoning"],
)
def test_the_answer_is_found_under_any_template(start_server, template, answer):
    client = start_server(template=template)
    client.post_json(
        CONFIDENCE, messages=build_user_messages("a") + build_assistant_messages("b", reasoning_content="c")
    )
    assert get_scored_text(client) == answer + "<|im_end|>"


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CONFIDENCE, {"messages": build_user_messages("a") * 2}, "messages"),
        (CONFIDENCE, {"messages": build_assistant_messages("b")}, "messages"),
        (
            CONFIDENCE,
            {"messages": build_user_messages("a") + build_assistant_messages("b " * 3000)},
            "messages",
        ),
        (
            CONFIDENCE,
            {"messages": build_user_messages("a") + build_assistant_messages("b"), "min_confidence": 0.5},
            "min_confidence",
        ),
        (
            CONFIDENCE,
            {"messages": build_user_messages("a") + build_assistant_messages("b"), "decoding": "unknown"},
            "decoding",
        ),
        (ACTIVATIONS, {"messages": build_user_messages("a")}, "token"),
        (ACTIVATIONS, {"messages": build_user_messages("a"), "token": ""}, "token"),
        (ACTIVATIONS, {"messages": build_user_messages("a"), "token": 10**6}, "token"),
        (ACTIVATIONS, {"messages": build_user_messages("a"), "token": 5, "positions": 65}, "positions"),
        (ACTIVATIONS, {"messages": build_user_messages("a " * 3000), "token": 5}, "messages"),
    ],
)
def test_invalid_input_is_a_400_that_names_the_field(scripted_client, route, body, param):
    assert parse_error(scripted_client.post(route, **body))["param"] == param
    assert not scripted_client.engine.requests


def test_activations_cover_only_the_end_of_a_long_prompt(scripted_client):
    response = scripted_client.post_json(
        ACTIVATIONS, messages=build_user_messages("a " * 200), token=" Paris, France"
    )
    assert (response["token"], [response["id"]]) == (" Paris", scripted_client.tokenize_text(" Paris"))
    assert {len(response["prompt"]), *map(len, response["logits"])} == {limits.MAX_LOGIT_LENS_POSITIONS}
    assert response["first_position"] + len(response["prompt"]) == len(
        scripted_client.engine.requests[-1].prompt
    )


def test_whole_prompt_adds_statistics_over_all_positions(scripted_client):
    body = {"messages": build_user_messages("a " * 200), "token": 5, "positions": 3}
    response = scripted_client.post_json(ACTIVATIONS, **body, whole_prompt=True)
    assert {len(response["prompt"]), *map(len, response["logits"])} == {3}
    # The first layer's logits are all 0.
    expected = pytest.approx(math.log(response["first_position"] + 3))
    assert (response["logsumexp"][0], response["entropy"][0]) == (expected, expected)


def test_the_last_layers_activations_give_the_contextual_entropy(real_client):
    [choice] = real_client.create_chat(
        messages=QUESTION, decoding="plain", max_tokens=1, confidence=True, seed=0
    ).choices
    [entry] = choice.confidence["tokens"]
    response = real_client.post_json(ACTIVATIONS, messages=QUESTION, token=entry["id"])
    assert "What is the capital of France?" in "".join(response["prompt"])
    assert (response["first_position"], len(response["logits"])) == (0, 30)
    weights = [math.exp(logit) for logit in response["logits"][-1]]
    probabilities = [weight / sum(weights) for weight in weights]
    entropy = -sum(probability * math.log(probability) for probability in probabilities)
    assert entropy == pytest.approx(entry["contextual_entropy"], abs=1e-3)
