"""`confidence` and `min_confidence` on every route that generates."""

import json
import random

import pytest
from openai.types.responses import Response

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.outputs import Token
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.text.detokenizer import Detokenizer, get_token_bytes_table
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.confidence import ConfidenceRenderer
from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    TOOLS,
    WEATHER_FUNCTION,
    build_user_messages,
    format_weather_call,
    join_deltas,
    parse_error,
)
from tests.support.server_process import sum_metric

SCORE_FIELDS = {"score": 0.75, "calibrated": True}
SCRIPT_WITH_ALL_SECTIONS = f"<think>zebra</think>walrus\n{format_weather_call('Oslo')}"
BODIES = {
    CHAT: {"messages": build_user_messages("a"), "tools": TOOLS, "logprobs": True, "top_logprobs": 2},
    COMPLETIONS: {"prompt": "a", "logprobs": 2},
    RESPONSES: {"input": "a", "tools": [{"type": "function", **WEATHER_FUNCTION}], "top_logprobs": 2},
}


def decode_entries(entries):
    return bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace")


def stream_confidence(client, route, index=0, **body):
    events = client.stream_events(route, **body)
    if route != RESPONSES:
        events = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    return [event["confidence"] for event in events if "confidence" in event]


def get_confidence(response, index=0):
    return (response["choices"][index] if "choices" in response else response)["confidence"]


@pytest.mark.parametrize("route", BODIES)
def test_a_response_has_confidence_only_if_requested(scripted_client, route):
    assert "confidence" not in scripted_client.post(route, **BODIES[route]).text
    confidence = get_confidence(scripted_client.post_json(route, **BODIES[route], confidence=True))
    assert confidence == SCORE_FIELDS | {"tokens": confidence["tokens"]}
    assert [entry["token"] for entry in confidence["tokens"]] == ["Hello", " there", "."]
    assert confidence["tokens"][0] == {
        "id": scripted_client.tokenize_text("Hello")[0],
        "token": "Hello",
        "bytes": list(b"Hello"),
        "logprob": -0.5,
        "contextual_entropy": 2.0,
        "score": pytest.approx(0.6065, abs=1e-4),
        "changed": False,
    }


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_sends_the_entries_incrementally_and_the_score_last(scripted_client, route):
    scripted_client.engine.script = script = "<think>Hm.</think>A \U0001f992 it is."
    body = BODIES[route] | {"confidence": True}
    complete = get_confidence(scripted_client.post_json(route, **body))
    assert decode_entries(complete["tokens"]) == script
    confidences = stream_confidence(scripted_client, route, **body)
    assert len(confidences) > 1  # The scripted tokens arrive together, and are merged.
    assert [entry for confidence in confidences for entry in confidence["tokens"]] == complete["tokens"]
    if route == RESPONSES:
        assert scripted_client.stream_response(**body)[-1].response.confidence == complete
    else:
        assert ["score" in confidence for confidence in confidences] == [False] * (len(confidences) - 1) + [
            True
        ]
        assert confidences[-1] == SCORE_FIELDS | {"tokens": []}


@pytest.mark.parametrize("route", BODIES)
def test_entries_reveal_no_part_of_a_stop_string(scripted_client, route):
    scripted_client.engine.script = "one two three<|im_start|>"
    body = BODIES[route] | {"confidence": True}
    entries = get_confidence(scripted_client.post_json(route, **body, stop="wo thr"))["tokens"]
    assert [(entry["token"], entry["id"] is None) for entry in entries] == [("one", False), (" t", True)]
    confidences = stream_confidence(scripted_client, route, **body, stop="<|im_start|>")
    assert (
        "".join(entry["token"] for confidence in confidences for entry in confidence["tokens"])
        == "one two three"
    )


@pytest.mark.parametrize("seed", range(200))
def test_entries_never_precede_the_emitted_text(tokenizer, seed):
    rng, table = random.Random(seed), get_token_bytes_table(tokenizer)
    token_ids = tokenizer.encode("ab ab\U0001f992 \u9f98 \u00e9t\u00e9 banana<|im_start|>")
    prompt, answer = rng.choices(token_ids, k=3), rng.choices(token_ids, k=12)
    stop = (rng.choice(["an", "b a", "t\u00e9", "\ufffda", "a\ufffd", "\u00e9"]),)
    text = Detokenizer(tokenizer, prompt, stop=stop, skip_special_tokens=True)
    renderer = ConfidenceRenderer(table, EngineRequest(prompt=prompt, method=None, sampling=SamplingParams()))
    decoded = Detokenizer(tokenizer, prompt, stop=(), skip_special_tokens=True)._decoder
    partial_character, emitted_text, entries = decoded.buffer, "", []
    for count, token in enumerate(answer, start=1):
        new_text = text.add_token(token)
        is_last = text.is_stopped or count == len(answer)
        new_text += text.flush_text() if is_last else ""
        emitted_text += new_text
        tokens = [Token(token, new_text, None, False, 0, token_stats=TokenStats(0, 0, 0))]
        fields = renderer.render_delta(
            CompletionOutput(0, tokens=tokens, finish_reason="stop" if is_last else None)
        )
        entries += fields["tokens"] if fields else []
        entry_text = decode_entries([{"bytes": partial_character}, *entries]) if entries else ""
        assert len(entry_text) <= len(emitted_text)
        if is_last:
            assert entry_text == emitted_text or not entries
            break


def test_the_sdks_stream_helper_keeps_each_choices_score(scripted_client):
    scripted_client.engine.confidences = [Confidence(0.9, False, "it was cut off"), Confidence(0.75, True)]
    options = {
        "model": "scripted",
        "messages": build_user_messages("a"),
        "n": 2,
        "extra_body": {"min_confidence": 0.5},
    }
    with scripted_client.sdk.chat.completions.stream(**options) as stream:
        low, high = (choice.message for choice in stream.get_final_completion().choices)
    assert (low.content, low.confidence) == (None, {"score": 0.9, "calibrated": False})
    assert "needs a calibrated score, and there is none, since it was cut off" in low.refusal
    assert (high.content, high.refusal, high.confidence) == ("Hello there.", None, SCORE_FIELDS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_an_abstention_reveals_nothing_of_the_output(scripted_client, route, stream):
    """Two different answers of one length must give responses that differ only in their ids and times."""

    def get_response(script, min_confidence):
        scripted_client.engine.script = script
        body = BODIES[route] | {"min_confidence": min_confidence}
        return remove_varying_fields(
            scripted_client.stream_events(route, **body)
            if stream
            else scripted_client.post_json(route, **body)
        )

    def remove_varying_fields(value):
        if isinstance(value, dict):
            varying_fields = ("id", "item_id", "call_id", "created", "created_at", "completed_at")
            return {
                key: remove_varying_fields(item)
                for key, item in value.items()
                if key not in varying_fields or not item
            }
        return [remove_varying_fields(item) for item in value] if isinstance(value, list) else value

    first = SCRIPT_WITH_ALL_SECTIONS.replace("zebra", "a b").replace("walrus", "c d")
    length = len(scripted_client.tokenize_text(first)) - len(
        scripted_client.tokenize_text("<think>x y</think>z")
    )
    second = "<think>x y</think>z" + " w" * length
    assert get_response(first, 0.76) == get_response(second, 0.76)
    assert "Oslo" in json.dumps(get_response(first, 0.75)).replace('"Paris", "Oslo"', "")


def test_a_chat_abstention_is_a_refusal_with_its_score(scripted_client):
    scripted_client.engine.script = SCRIPT_WITH_ALL_SECTIONS
    choice = scripted_client.create_chat(tools=TOOLS, min_confidence=0.9).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (None, None, "stop")
    assert "its confidence, 0.75, is below" in choice.message.refusal
    assert choice.confidence == SCORE_FIELDS | {"tokens": []}
    assert join_deltas(scripted_client.stream_chat(min_confidence=0.9), "refusal") == choice.message.refusal


def test_a_completion_abstention_is_empty_but_echoes_its_prompt(scripted_client):
    choice = scripted_client.create_completion("a b", min_confidence=0.9).choices[0]
    assert (choice.text, choice.finish_reason) == ("", "content_filter")
    [echoed] = scripted_client.post_json(
        COMPLETIONS, prompt="a b", min_confidence=0.9, echo=True, logprobs=1
    )["choices"]
    assert (echoed["text"], echoed["logprobs"]["tokens"]) == ("a b", ["a", " b"])


def test_a_responses_abstention_is_stored_and_continued_as_its_refusal(scripted_client):
    scripted_client.engine.script = "<think>zebra</think>walrus"
    options = {"model": "scripted", "input": "a", "extra_body": {"min_confidence": 0.9}}
    with scripted_client.sdk.responses.stream(**options) as stream:
        response = stream.get_final_response()
    [[part]] = [item.content for item in response.output]
    assert (part.type, response.output_text, response.confidence["score"]) == ("refusal", "", 0.75)
    events = scripted_client.stream_response(min_confidence=0.9)
    assert [event.delta for event in events if event.type.endswith("delta")] == [part.refusal]

    stored = scripted_client.http.get(f"{RESPONSES}/{response.id}").text
    assert Response.model_validate_json(stored).output[0].content[0].refusal == part.refusal
    scripted_client.create_response("And?", previous_response_id=response.id)
    assert part.refusal in scripted_client.engine.last_prompt
    assert not any(word in stored + scripted_client.engine.last_prompt for word in ("zebra", "walrus"))


def test_an_output_that_meets_the_threshold_arrives_complete(scripted_client):
    scripted_client.engine.script = SCRIPT_WITH_ALL_SECTIONS
    chunks = scripted_client.stream_chat(tools=TOOLS, min_confidence=0.5)
    assert (join_deltas(chunks, "reasoning_content"), join_deltas(chunks)) == ("zebra", "walrus")
    [call] = chunks[1].choices[0].delta.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Oslo"}')
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert decode_entries(chunks[-1].choices[0].confidence["tokens"]) == SCRIPT_WITH_ALL_SECTIONS


def test_a_buffered_stream_that_fails_sends_none_of_its_text(scripted_client):
    scripted_client.engine.paused = True
    body = {"messages": build_user_messages("a"), "stream": True, "min_confidence": 0}
    with scripted_client.http.stream("POST", CHAT, json=body) as stream:
        scripted_client.engine.send_long_tokens(scripted_client.engine.requests[0])
        scripted_client.engine.simulate_failure()
        text = stream.read().decode()
    assert "engine_error" in text
    assert "xxx" not in text


@pytest.mark.parametrize("route", BODIES)
def test_min_confidence_without_a_detector_is_a_400_that_names_calibrate(scripted_client, route):
    scripted_client.engine.model.detector.is_fitted = False
    error = parse_error(scripted_client.post(route, min_confidence=0, **BODIES[route]))
    assert (error["param"], "sharpserve calibrate" in error["message"]) == ("min_confidence", True)


def test_confidence_with_max_tokens_0_is_rejected(scripted_client):
    refusal = scripted_client.post(COMPLETIONS, prompt="a", max_tokens=0, confidence=True)
    assert parse_error(refusal)["param"] == "confidence"


def test_metrics_count_scores_and_abstentions(start_server):
    client = start_server()
    client.engine.confidences = [Confidence(0.25, False), Confidence(0.75, True)]
    client.create_chat()
    client.create_chat(confidence=True, decoding="dola")
    client.create_chat(min_confidence=0.5, n=4)
    metrics = client.read_metrics()
    assert sum_metric(metrics, "withheld_answers_total") == 2
    assert metrics['sharpserve_withheld_answers_total{method="plain"}'] == 2
    assert sum_metric(metrics, "confidence_count") == 5
    assert metrics['sharpserve_confidence_sum{calibrated="true",method="plain"}'] == 1.5
    assert metrics['sharpserve_confidence_bucket{calibrated="false",le="0.3",method="dola"}'] == 1
