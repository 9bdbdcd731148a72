"""The spans that `grounded` checks, in tokens, and the quotes that can replace them."""

import pytest

from sharpserve.confidence.grounding.citations import CitationIndex
from sharpserve.confidence.grounding.quotes import QuoteFinder
from sharpserve.engine.client.serialization import deserialize_request, serialize_request
from sharpserve.engine.outputs import Token
from tests.support.api_client import CHAT, TOOLS, build_user_messages, format_weather_call

DOCUMENT = "The bridge opened in 1987. It has two lanes."


@pytest.fixture
def check_script(scripted_client, monkeypatch):
    """Returns the request's checker after it has read the script, the spans, and each span's tokens' text."""
    engine = scripted_client.engine

    def check(script, **fields):
        engine.enable_grounding(monkeypatch, script, unsupported_text=" blue")
        monkeypatch.setattr(
            "sharpserve.decoding.methods.grounded.Grounded.get_unsupported_reason", lambda _: None
        )
        body = {"messages": build_user_messages("When was it opened?"), "documents": [DOCUMENT]}
        scripted_client.post_json(CHAT, **body | fields, decoding="grounded")
        request, events = deserialize_request(serialize_request(engine.requests[-1]), engine.model), []
        engine.add_request(request, events.append)
        tokens, checker = [event for event in events if isinstance(event, Token)], request.span_checker.copy()
        spans = [span for token in tokens for span in checker.add_token(token)]
        spans += checker.finish_output(events[-1].reason)
        texts = ["".join(token.text for token in tokens[span.start_index : span.end_index]) for span in spans]
        return checker, spans, texts

    return check


def test_a_lead_in_cannot_end_the_output(check_script):
    _, spans, texts = check_script("Facts:\n\n1. It is old. It is blue.")
    assert texts == ["Facts:", " It is old.", " It is blue."]
    assert [span.can_end_output for span in spans] == [False, True, True]
    assert [span.score > 0.5 for span in spans] == [True, True, False]


@pytest.mark.parametrize("stop", [". Bye", ".\n", ". It was", "old. Bye", [". Bye", "It was"]])
def test_a_stop_prefix_does_not_change_the_spans(check_script, stop):
    script = "It is old. It is long."
    assert check_script(script, stop=stop)[1] == check_script(script)[1]


def test_the_last_span_can_end_the_output_if_a_stop_string_starts_in_its_last_token(check_script):
    _, spans, _ = check_script("It is (old).\nBye", stop=".\nBye")
    assert [(span.text, span.can_end_output) for span in spans] == [("It is (old)", True)]


def test_only_the_last_span_is_truncated(check_script):
    _, spans, _ = check_script("It is old. It is long.", max_tokens=6)
    assert [(span.text, span.is_truncated) for span in spans] == [("It is old.", False), ("It is", True)]


def test_reasoning_and_tool_calls_pass_token_by_token(check_script):
    _, spans, texts = check_script("<think>It is blue.</think>It is old.")
    assert " blue" in texts
    assert [span.text for span in spans if span.text] == ["It is old."]
    _, spans, texts = check_script(format_weather_call("a blue city"), tools=TOOLS)
    assert " blue" in texts
    assert {(span.text, span.score) for span in spans} == {("", 1)}


def test_a_quote_keeps_the_whitespace_of_the_span_and_comes_only_from_documents(check_script):
    checker, spans, _ = check_script("Yes. It opened long ago.")
    assert checker.find_quote(spans[1]) == " The bridge opened in 1987."
    prefill = [*build_user_messages("When was it opened?"), {"role": "assistant", "content": "As you know,"}]
    for fields in (
        {"documents": [], "messages": build_user_messages(DOCUMENT)},
        {"tools": TOOLS},
        {"messages": prefill, "continue_final_message": True, "add_generation_prompt": False},
    ):
        checker, spans, _ = check_script("It opened long ago.", **fields)
        assert checker.find_quote(spans[0]) == ""


@pytest.mark.parametrize(
    ("script", "document", "stop", "expected"),
    [
        ("是。橋很藍。", "橋很長。", [], "是。橋很長。"),
        ("Yes. The bridge opened late.", DOCUMENT, [" The end"], "Yes. The bridge opened in 1987."),
        ("Yes.\nThe bridge opened late.", DOCUMENT, ["\n\n"], "Yes.\nThe bridge opened in 1987."),
        ("Yes. The bridge opened late.", DOCUMENT, [". Bye"], "Yes. The bridge opened in 1987."),
        ("Yes.\nThe bridge opened late.", DOCUMENT, [".\n\n"], "Yes.\nThe bridge opened in 1987."),
    ],
)
def test_a_quote_replaces_the_tokens_that_the_detokenizer_buffered(
    check_script, scripted_client, script, document, stop, expected
):
    checker, spans, _ = check_script(
        script, messages=build_user_messages("Summarize it."), documents=[document], stop=stop
    )
    tokenizer = scripted_client.engine.model.tokenizer
    shared_ids = tokenizer.encode(script, add_special_tokens=False)[: spans[1].start_index]
    assert tokenizer.decode(shared_ids) + checker.find_quote(spans[1]) == expected


@pytest.mark.parametrize(
    ("user_text", "score", "expected"),
    [
        ("How many lanes?", 0.5, "It has two lanes."),
        ("Summarize this.", 0.1, "It has two lanes."),
        ("How many lanes?", 0.1, ""),
        ("Where can I park?", 0.5, ""),
        ("Where can I park\uff1f", 0.5, ""),
    ],
)
def test_an_invention_or_an_unrelated_question_gets_no_quote(user_text, score, expected):
    finder = QuoteFinder(CitationIndex([DOCUMENT]), user_text)
    assert finder.find_quote("There are two wide lanes.", score) == expected
