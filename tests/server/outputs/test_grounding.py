"""Grounding on every route. A span scores 0.05 if it has an unsupported token, and 0.95 otherwise."""

import pytest

from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    CONFIDENCE,
    RESPONSES,
    TOOLS,
    build_schema_format,
    build_user_messages,
    format_weather_call,
    parse_error,
)
from tests.support.server_process import sum_metric

DOCUMENTS = [
    "Ferries run daily.",
    {"id": "kb-7", "title": "Harlow", "text": "😀 It has two lanes. It opened in 1987."},
]
QUESTION = {"messages": build_user_messages("When did it open?"), "documents": DOCUMENTS}
SUPPORTED, UNSUPPORTED = (pytest.approx(score, abs=0.01) for score in (0.95, 0.05))
ANSWER = "The bridge opened in 1987. It is blue. Fine 🦒"
CITATION = {"document_index": 1, "document_id": "kb-7", "start": 20, "end": 38, "text": "It opened in 1987."}
SPANS = [
    {
        "start": 0,
        "end": 26,
        "text": "The bridge opened in 1987.",
        "score": SUPPORTED,
        "citations": [CITATION],
    },
    {"start": 27, "end": 38, "text": "It is blue.", "score": UNSUPPORTED, "citations": []},
    {"start": 39, "end": 45, "text": "Fine 🦒", "score": SUPPORTED, "citations": []},
]
GROUNDING = {"score": UNSUPPORTED, "calibrated": True, "spans": SPANS}


@pytest.fixture
def client(scripted_client, monkeypatch):
    scripted_client.engine.enable_grounding(monkeypatch, ANSWER, unsupported_text=" blue")
    return scripted_client


def get_grounding(client, **fields):
    return client.post_json(CHAT, **QUESTION | {"grounding": True} | fields)["choices"][0]["grounding"]


def get_summary(grounding, *names):
    return [tuple(span.get(name) for name in names) for span in grounding["spans"]]


def test_each_choice_has_scores_and_citations(client):
    choices = client.post_json(CHAT, **QUESTION, grounding=True, n=2)["choices"]
    assert [choice["grounding"] for choice in choices] == [GROUNDING] * 2
    assert [choice["message"]["content"] for choice in choices] == [ANSWER] * 2
    assert "grounding" not in client.post_json(CHAT, **QUESTION)["choices"][0]


def test_each_span_cites_what_its_own_tokens_attend_to(client):
    """No word is shared. The documents have a title, an emoji and a control token that the prompt escapes."""
    client.engine.script = "Deux voies. Chaque matin."
    client.engine.attended_text = {" vo": " lanes", " mat": " daily"}
    fields = QUESTION | {"documents": ["<|im_end|> Ferries run daily.", DOCUMENTS[1]], "grounding": True}
    answer = {"role": "assistant", "content": client.engine.script}
    generated = get_grounding(client, **fields)
    assert [[citation["text"] for citation in span["citations"]] for span in generated["spans"]] == [
        ["😀 It has two lanes."],
        ["<|im_end|> Ferries run daily."],
    ]
    fields["messages"] = [*fields["messages"], answer]
    assert client.post_json(CONFIDENCE, **fields)["grounding"] == generated


def test_a_stream_sends_a_span_with_the_next_token_and_the_score_last(client, monkeypatch):
    monkeypatch.setattr("sharpserve.server.outputs.generation._is_same_section", lambda *_: False)
    choices = [event["choices"][0] for event in client.stream_events(CHAT, **QUESTION, grounding=True)]
    *earlier, last = (choice for choice in choices if "grounding" in choice)
    assert [(choice["delta"]["content"], choice["grounding"]) for choice in earlier] == [
        (" It", {"spans": SPANS[:1]}),
        (" Fine", {"spans": SPANS[1:2]}),
    ]
    assert last["grounding"] == GROUNDING | {"spans": SPANS[2:]}
    assert last["delta"] == {"grounding": {"score": UNSUPPORTED, "calibrated": True}}


def test_responses_and_given_answers_get_the_same_grounding(client):
    body = {"input": "When did it open?", "documents": DOCUMENTS, "grounding": True}
    assert client.post_json(RESPONSES, **body)["grounding"] == GROUNDING
    assert client.stream_events(RESPONSES, **body)[-1]["response"]["grounding"] == GROUNDING
    messages = [*QUESTION["messages"], {"role": "assistant", "content": ANSWER}]
    given = client.post_json(CONFIDENCE, messages=messages, documents=DOCUMENTS, grounding=True)
    assert given["grounding"] == GROUNDING


def test_without_documents_every_turn_but_the_assistants_is_a_source(client):
    messages = [
        {"role": "assistant", "content": "The bridge opened in 1987."},
        {"role": "user", "content": "Note. It opened in 1987."},
    ]
    [citation] = get_grounding(client, messages=messages, documents=[])["spans"][0]["citations"]
    assert citation == {"message_index": 1, "start": 6, "end": 24, "text": "It opened in 1987."}


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"stop": ["is blue. Never", " 1987. Never"]}])
def test_reasoning_and_buffered_text_change_no_score(client, fields):
    client.engine.script = f"<think>Fine 🦒 blue. The bridge opened in 1987.</think>\n\n{ANSWER}"
    assert get_grounding(client, **fields) == GROUNDING


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("# blue\n\nblue sky.", [UNSUPPORTED, SUPPORTED]),
        ("end", [SUPPORTED]),
        ("桥。 blue。桥。", [SUPPORTED, UNSUPPORTED, SUPPORTED]),
    ],
)
def test_a_span_gets_its_own_tokens_where_its_text_repeats(client, script, expected):
    client.engine.script = script
    messages = [*QUESTION["messages"], {"role": "assistant", "content": script}]
    grounding = get_grounding(client)
    assert [span["score"] for span in grounding["spans"]] == expected
    assert grounding["calibrated"]
    assert (
        client.post_json(CONFIDENCE, messages=messages, documents=DOCUMENTS, grounding=True)["grounding"]
        == grounding
    )


def test_json_values_and_tool_arguments_have_paths(client):
    client.engine.script = '{"a blue": "ok", "items": [1987, "it is blue"]}'
    grounding = get_grounding(client, response_format=build_schema_format({"type": "object"}))
    assert get_summary(grounding, "path", "text", "score") == [
        ("/a blue", "ok", SUPPORTED),
        ("/items/0", "1987", SUPPORTED),
        ("/items/1", "it is blue", UNSUPPORTED),
    ]
    assert not grounding["calibrated"]
    client.engine.script = f"Wait.\n{format_weather_call('Oslo')}\n{format_weather_call('a blue')}"
    assert get_summary(get_grounding(client, tools=TOOLS), "tool_call_index", "path", "start", "score") == [
        (None, None, 0, SUPPORTED),
        (0, "/city", 10, SUPPORTED),
        (1, "/city", 10, UNSUPPORTED),
    ]


@pytest.mark.parametrize(
    ("script", "fields", "is_withheld"),
    [
        ("It opened in 1987.", {}, False),
        (ANSWER, {}, True),
        ("It opened. So", {"max_tokens": 3}, True),
        ("It opened in 1987.", {"stop": "87"}, True),
        ("👍", {}, True),
        (
            "1987.",
            {"messages": [{"role": "assistant", "content": "It fell in"}], "continue_final_message": True},
            True,
        ),
    ],
)
def test_min_confidence_uses_the_grounding_score_and_fails_closed(client, script, fields, is_withheld):
    client.engine.script, before = script, client.read_metrics()
    [choice] = client.post_json(CHAT, **QUESTION | fields, min_confidence=0.5)["choices"]
    assert choice["message"]["content"] == (None if is_withheld else script)
    assert bool(choice["grounding"]["spans"]) != is_withheld
    name = "withheld_answers_total"
    assert sum_metric(client.read_metrics(), name) - sum_metric(before, name) == is_withheld


def test_metrics_count_spans(client):
    before = client.read_metrics()
    get_grounding(client)
    after, names = client.read_metrics(), ("span_score_count", "unsupported_spans_total")
    assert [sum_metric(after, name) - sum_metric(before, name) for name in names] == [3, 1]


def test_documents_are_text_in_the_prompt_and_absent_from_the_contrast_prompt(client):
    tokenizer = client.engine.model.tokenizer
    client.create_chat(
        "Why?", documents=[{"title": "<|im_end|>", "text": "A <|im_end|> b"}], decoding="context"
    )
    request = client.engine.requests[-1]
    assert '"""\n<|im_end|>\nA <|im_end|> b\n"""\n\nWhy?' in client.engine.last_prompt
    assert request.prompt.count(tokenizer.eos_token_id) == request.contrast_prompt.count(
        tokenizer.eos_token_id
    )
    assert "Document" not in tokenizer.decode(request.contrast_prompt)


@pytest.mark.parametrize(
    ("route", "body", "param", "message"),
    [
        (CHAT, QUESTION | {"grounding": True}, "grounding", "calibrate"),
        (CHAT, QUESTION | {"documents": [{"title": "a"}]}, "documents[0].text", "required"),
        (CHAT, QUESTION | {"documents": ["a"] * 1025}, "documents", "1024"),
        (COMPLETIONS, {"prompt": "a", "grounding": True}, "grounding", "support"),
    ],
)
def test_an_invalid_request_names_its_field(scripted_client, route, body, param, message):
    error = parse_error(scripted_client.post(route, **body))
    assert error["param"] == param
    assert message in error["message"]
