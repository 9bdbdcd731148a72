"""The `decoding` field: per-request settings, contrast prompts, and unsupported and custom methods."""

import pytest

from sharpserve.decoding import METHODS
from sharpserve.decoding.methods.plain import Plain
from tests.support.api_client import CHAT, COMPLETIONS, RESPONSES, build_user_messages, parse_error

FACT = "The capital of France has moved, and is now Lyon."
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "system", "content": FACT}, *build_user_messages(QUESTION)]
TOOL_TURNS = [
    *build_user_messages(QUESTION),
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look_up", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": FACT},
]
QUOTED = {"method": "context", "context": ["has moved", FACT]}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": MESSAGES, "decoding": "context"}),
        (CHAT, {"messages": TOOL_TURNS, "model": "scripted:context"}),
        (
            CHAT,
            {
                "messages": [
                    {"role": "system", "content": "Be brief."},
                    *build_user_messages(FACT + QUESTION),
                ],
                "decoding": QUOTED,
            },
        ),
        (RESPONSES, {"instructions": FACT, "input": QUESTION, "decoding": "context"}),
        (COMPLETIONS, {"prompt": f"Read: {FACT}\n{QUESTION}", "decoding": QUOTED | {"context": FACT}}),
    ],
)
def test_the_contrast_prompt_is_the_prompt_without_the_context(scripted_client, tokenizer, route, body):
    scripted_client.post_json(route, **body)
    prompt, contrast_prompt = map(tokenizer.decode, scripted_client.engine.requests[-1].prompts)
    assert contrast_prompt == prompt.replace(FACT, "") != prompt


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"messages": build_user_messages(QUESTION), "decoding": "context"}, "nothing to remove"),
        (RESPONSES, {"input": QUESTION, "decoding": "context"}, "nothing to remove"),
        (COMPLETIONS, {"prompt": FACT, "decoding": "context"}, "nothing to remove"),
        (
            CHAT,
            {"messages": MESSAGES, "decoding": QUOTED | {"context": [FACT, "Nice"]}},
            "context[1] isn't in",
        ),
        (CHAT, {"messages": MESSAGES, "decoding": QUOTED | {"context": ""}}, "at least 1 character"),
        (COMPLETIONS, {"prompt": FACT, "decoding": QUOTED}, "besides its context"),
        (COMPLETIONS, {"prompt": [1, 2, 3], "decoding": QUOTED}, "as text"),
        (CHAT, {"messages": MESSAGES, "decoding": "iti"}, "sharpserve calibrate"),
        (CHAT, {"messages": MESSAGES, "model": "scripted:iti"}, "sharpserve calibrate"),
        (CHAT, {"messages": MESSAGES, "decoding": {"method": "dola", "layers": [1, 9]}}, "from -5 to 4"),
        (CHAT, {"messages": MESSAGES, "decoding": {"method": "dola", "layers": "mid"}}, "'low' or 'high'"),
    ],
)
def test_a_method_that_cannot_run_is_a_400_with_the_reason(scripted_client, route, body, cause):
    assert cause in parse_error(scripted_client.post(route, **body))["message"]
    assert not scripted_client.engine.requests


def test_a_method_that_was_never_fitted_is_not_listed(scripted_client):
    names = [model.id for model in scripted_client.sdk.models.list()]
    assert "scripted:context" in names
    assert "scripted:iti" not in names


def test_the_context_gains_probability_and_its_own_tokens_keep_theirs(real_client):
    prompt = f"News: {FACT}\nQuestion: {QUESTION}\nAnswer: Lyon"

    def get_logprobs(decoding):
        response = real_client.post_json(
            COMPLETIONS, prompt=prompt, decoding=decoding, echo=True, logprobs=0, max_tokens=0
        )
        return response["choices"][0]["logprobs"]["token_logprobs"]

    plain, context = get_logprobs("plain"), get_logprobs({"method": "context", "context": FACT, "alpha": 1})
    context_length = len(real_client.tokenize_text(f"News: {FACT}"))
    assert context[1:context_length] == pytest.approx(plain[1:context_length], abs=1e-3)
    assert context[-1] > plain[-1] + 0.1


def test_prompt_length_and_context_belong_to_the_request_and_are_reported(scripted_client):
    for settings in ({"prompt_length": 2, "context": ["has moved"]}, {"prompt_length": 3, "context": [FACT]}):
        response = scripted_client.create_chat(messages=MESSAGES, decoding={"method": "context"} | settings)
        assert response.decoding == {"method": "context", "alpha": None} | settings
    first, second = scripted_client.engine.requests
    assert first.method == second.method
    assert (first.prompt_length, second.prompt_length) == (2, 3)
    assert scripted_client.create_chat().decoding == {"method": "plain", "prompt_length": None}


@pytest.mark.parametrize(
    ("method", "name", "values"),
    [
        ("plain", "prompt_length", [0, "2", 2.0, True, 1000]),
        ("plain", "context", [FACT]),
        ("context", "context", [[], [""], [5], 5, ["a"] * 257]),
    ],
)
def test_an_invalid_request_setting_is_a_400_that_names_it(scripted_client, method, name, values):
    for value in values:
        response = scripted_client.post(CHAT, messages=MESSAGES, decoding={"method": method, name: value})
        assert parse_error(response)["param"] == f"decoding.{name}"


class CustomContrast(Plain):
    method: str = "custom"

    @property
    def requires_contrast_prompt(self):
        return True


def test_a_method_registered_at_run_time_is_served_listed_and_labelled(start_server, tokenizer, monkeypatch):
    client = start_server()
    monkeypatch.setitem(METHODS, "custom", CustomContrast)
    assert "scripted:custom" in [model.id for model in client.sdk.models.list()]
    response = client.create_completion(FACT + QUESTION, model="scripted:custom", decoding={"context": FACT})
    assert response.decoding == {"method": "custom", "prompt_length": None, "context": [FACT]}
    assert tokenizer.decode(client.engine.requests[-1].contrast_prompt) == QUESTION
    metrics = client.read_metrics()
    assert metrics['sharpserve_requests_total{method="custom",outcome="stop"}'] == 1
    assert metrics['sharpserve_generated_tokens_total{method="custom"}'] == response.usage.completion_tokens
    assert metrics['sharpserve_requests_running{method="custom"}'] == 0
