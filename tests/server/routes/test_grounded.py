"""`grounded` over HTTP, on a tiny random model that `logit_bias` limits to short sentences."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import pytest

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.engine.client.threaded import ThreadedEngineClient
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.startup import build_engine
from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    CONFIDENCE,
    RESPONSES,
    TOOLS,
    ApiClient,
    build_user_messages,
    join_deltas,
    parse_error,
)
from tests.support.engines import add_random_grounding_detector
from tests.support.scripted_engine import serve_in_thread
from tests.support.server_process import sum_metric

pytestmark = pytest.mark.slow

DOCUMENT = "Cats sleep."


@dataclass
class PositionalGrammar:
    """Allows only `allowed_tokens[i]` at output index i."""

    allowed_tokens: list
    index: int = 0

    def apply_token_bitmask(self, logits):
        tokens = self.allowed_tokens[self.index]
        allowed_logits = logits[tokens]
        logits.fill_(-math.inf)[tokens] = allowed_logits

    def advance(self, token):
        self.index += 1

    def copy(self):
        return replace(self)


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    profile_directory = str(tmp_path_factory.mktemp("profiles"))
    config = EngineConfig(
        model=tiny_model, dtype="float32", kernels=False, kv_cache_tokens=4096, profile_dir=profile_directory
    )
    engine = ThreadedEngineClient(lambda: add_random_grounding_detector(build_engine(config)))
    with (
        serve_in_thread(engine) as (server, url),
        closing(ApiClient(url, tiny_model, engine, server)) as client,
    ):
        engine.wait_until_ready()
        yield client


def build_body(client, min_score, **fields):
    token_ids = client.tokenize_text(" The It We You !")
    return {
        "messages": build_user_messages("Do cats sleep?"),
        "documents": [DOCUMENT],
        "decoding": {"method": "grounded", "min_score": min_score},
        "logit_bias": dict.fromkeys(token_ids, 100),
        "max_tokens": 20,
        "temperature": 1,
        "seed": 0,
    } | fields


def get_choices(client, min_score, **fields):
    return client.post_json(CHAT, **build_body(client, min_score, **fields))["choices"]


def test_without_a_rewind_it_equals_plain_with_grounding(client):
    fields = {"n": 2, "logprobs": True, "confidence": True}
    grounded, plain = (
        get_choices(client, 0, **fields),
        get_choices(client, 0, decoding="plain", grounding=True, **fields),
    )
    for actual, expected in zip(grounded, plain, strict=True):
        assert actual["message"] == expected["message"]
        assert actual["grounding"]["score"] == pytest.approx(expected["grounding"]["score"], abs=1e-4)
        assert actual["confidence"]["score"] == pytest.approx(expected["confidence"]["score"], abs=1e-4)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"stop": "You You You", "confidence": True}])
def test_every_returned_span_passes_and_has_the_score_of_the_returned_text(client, fields):
    fields |= {"n": 4, "logprobs": True}
    plain = get_choices(client, 0, **fields)
    scores = sorted(span["score"] for choice in plain for span in choice["grounding"]["spans"])
    body = build_body(client, min_score := scores[len(scores) // 2] - 1e-3, **fields)
    response, chunks = client.post_json(CHAT, **body), client.stream_chat(**body)
    answered = [choice for choice in response["choices"] if choice["message"]["content"]]
    assert any(choice["message"] != plain[choice["index"]]["message"] for choice in answered)
    for choice in answered:
        content, spans = choice["message"]["content"], choice["grounding"]["spans"]
        assert content == join_deltas(chunks, index=choice["index"])
        token_texts = [entry["token"] for entry in choice["logprobs"]["content"]]
        assert content == "".join(token_texts)
        assert all(span["score"] >= min_score for span in spans)
        messages = [*body["messages"], {"role": "assistant", "content": content}]
        given = client.post_json(
            CONFIDENCE, messages=messages, documents=[DOCUMENT], grounding=True, tools=body.get("tools")
        )
        assert token_texts == [entry["token"] for entry in given["tokens"]][: len(token_texts)]
        # The last span of a truncated output lacks a projection.
        for span, expected in zip(spans[:-1], given["grounding"]["spans"], strict=False):
            assert span["score"] == pytest.approx(expected["score"], abs=1e-3)


def script_output(client, monkeypatch, token_texts, scores):
    """Output index i allows the tokens of `token_texts[i]`. A span that isn't in `scores` scores 0.4."""
    model = client.engine.model
    allowed_tokens = [*map(client.tokenize_text, token_texts), [*model.eos_token_ids]]
    monkeypatch.setattr(
        model.grounding_detector, "score_span", lambda text, *_, **__: Confidence(scores.get(text, 0.4), True)
    )
    monkeypatch.setattr(
        "sharpserve.server.inputs.processor.build_grammar_factory",
        lambda *_: lambda: PositionalGrammar(allowed_tokens),
    )


@pytest.mark.parametrize(("fork_score", "expected"), [(0.6, DOCUMENT), (0.8, "It!")])
def test_a_quote_replaces_the_last_span_unless_a_fork_clearly_passes(
    client, monkeypatch, fork_score, expected
):
    script_output(client, monkeypatch, [" The It", "!"], {DOCUMENT: 1.0, "It!": fork_score})
    [choice] = get_choices(client, 0.5, logit_bias={client.tokenize_text(" The")[0]: 50}, temperature=0)
    assert choice["message"]["content"].strip() == expected


@pytest.mark.parametrize(("quote_score", "expected"), [(0.0, "Yes."), (1.0, f"Yes. {DOCUMENT}")])
def test_a_span_that_passed_is_returned_if_it_ends_in_a_stop_prefix(
    client, monkeypatch, quote_score, expected
):
    script_output(client, monkeypatch, ["Yes", ".", " We", " do", "."], {"Yes.": 1.0, DOCUMENT: quote_score})
    [choice] = get_choices(client, 0.5, stop=". Bye", logprobs=True)
    assert choice["message"]["content"] == expected
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == expected
    assert " ".join(span["text"] for span in choice["grounding"]["spans"]) == expected


def test_an_answer_with_no_passing_span_is_refused(client):
    names = ("rewinds_total", "withheld_answers_total")
    before = client.read_metrics()
    [choice] = get_choices(client, 1)
    after = client.read_metrics()
    assert [sum_metric(after, name) - sum_metric(before, name) for name in names] == [1, 1]
    assert choice["message"]["content"] is None
    assert "the sources don't support it" in (refusal := choice["message"]["refusal"])
    assert choice["grounding"]["spans"] == []
    assert 0 < choice["grounding"]["score"] < 1
    chunks = client.stream_chat(**build_body(client, 1))
    assert join_deltas(chunks, "refusal") == refusal
    assert {chunk.choices[0].delta.content for chunk in chunks} == {None}
    assert get_choices(client, 1, min_confidence=0.5)[0]["message"]["refusal"] == refusal
    body = {"input": "Hi", "model": f"{client.model}:grounded", "decoding": {"min_score": 1}}
    response = client.post_json(RESPONSES, **body, max_output_tokens=4)
    assert [part["type"] for item in response["output"] for part in item["content"]] == ["refusal"]


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"min_tokens": 1}, {"ignore_eos": True}]
)
def test_fields_that_forbid_an_early_end_are_rejected(client, fields):
    assert parse_error(client.post(CHAT, **build_body(client, 0.5, **fields)))["param"] in fields


def test_it_needs_a_chat_and_a_detector(client, scripted_client):
    assert (
        "needs sources" in parse_error(client.post(COMPLETIONS, prompt="a", decoding="grounded"))["message"]
    )
    response = scripted_client.post(CHAT, messages=build_user_messages("a"), decoding="grounded")
    assert "sharpserve calibrate" in parse_error(response)["message"]
