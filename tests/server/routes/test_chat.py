"""Chat completions, through the official SDK, from a real model in a real server process."""

import asyncio
import math

import openai
import pytest

from sharpserve.decoding import METHODS
from tests.support.api_client import CHAT, GENERAL_METHODS, build_user_messages, join_deltas, parse_error

QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.mark.parametrize("method", GENERAL_METHODS)
def test_the_sdk_gets_the_same_output_with_and_without_streaming(real_client, method):
    body = {
        "model": f"{real_client.model}:{method}",
        "messages": build_user_messages(QUESTION),
        "temperature": 0,
    }
    complete = real_client.sdk.chat.completions.create(**body)
    with real_client.sdk.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in complete.choices[0].message.content
    assert streamed.choices[0].message.content == complete.choices[0].message.content
    assert streamed.choices[0].finish_reason == complete.choices[0].finish_reason == "stop"
    assert streamed.usage.total_tokens == complete.usage.total_tokens
    assert streamed.decoding == complete.decoding
    assert complete.decoding["method"] == method


async def test_concurrent_streams_under_different_methods_match_sequential_runs(real_client):
    async with openai.AsyncOpenAI(base_url=f"{real_client.url}/v1", api_key="unused") as sdk:

        async def stream_text(method):
            stream = await sdk.chat.completions.create(
                model=real_client.model,
                messages=build_user_messages("Name a river."),
                stream=True,
                extra_body={"decoding": method},
                **GREEDY,
            )
            return join_deltas([chunk async for chunk in stream])

        concurrent = await asyncio.gather(*map(stream_text, GENERAL_METHODS))
    sequential = [
        real_client.create_chat("Name a river.", decoding=method, **GREEDY) for method in GENERAL_METHODS
    ]
    assert concurrent == [response.choices[0].message.content for response in sequential]


@pytest.mark.parametrize(
    ("suffix", "decoding", "expected"),
    [
        ("", None, {"method": "activation"}),
        (":ndad", None, {"method": "ndad"}),
        (":ndad", "plain", {"method": "plain"}),
        (":plain", {"method": "activation", "alpha": 0.8, "layer": 26}, {"alpha": 0.8, "layer": 26}),
        (":ndad", {"prompt_length": 3}, {"method": "ndad", "prompt_length": 3}),
        ("", {"method": None, "alpha": 0.25}, {"method": "activation", "alpha": 0.25}),
    ],
)
def test_the_body_overrides_the_suffix_and_the_suffix_overrides_the_default(
    real_client, suffix, decoding, expected
):
    response = real_client.create_chat(model=real_client.model + suffix, decoding=decoding, max_tokens=1)
    assert expected.items() <= response.decoding.items()


def test_models_lists_the_bare_name_first_and_finds_names_with_a_slash(real_client):
    names = [model.id for model in real_client.sdk.models.list()]
    methods = [
        method
        for method in METHODS
        if method not in ("iti", "rerank", "grounded") or f"{real_client.model}:{method}" in names
    ]
    assert names == [real_client.model, *(f"{real_client.model}:{method}" for method in methods)]
    assert real_client.sdk.models.retrieve(names[-1]).id == names[-1]
    assert real_client.http.get(f"/v1/models/{real_client.model}").json()["id"] == real_client.model
    assert parse_error(real_client.http.get("/v1/models/other/model"), 404)["code"] == "model_not_found"


def test_chunks_come_in_the_order_that_clients_expect(real_client):
    *chunks, last = real_client.stream_chat(
        n=2, max_tokens=3, ignore_eos=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert [(choice.index, choice.delta.role) for choice in choices[:2]] == [
        (0, "assistant"),
        (1, "assistant"),
    ]
    assert not any(choice.delta.role for choice in choices[2:])
    for index in range(2):
        *before, final = (choice.finish_reason for choice in choices if choice.index == index)
        assert (set(before), final) == ({None}, "length")
    assert [hasattr(chunk, "decoding") for chunk in chunks] == [True] + [False] * (len(chunks) - 1)
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_usage_is_streamed_only_as_asked(real_client):
    assert not any(chunk.usage for chunk in real_client.stream_chat(QUESTION, **GREEDY))
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = real_client.stream_chat(QUESTION, temperature=0, max_tokens=3, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3, 3, 3]


def test_seeded_choices_are_reproducible_under_unseeded_traffic_and_differ_from_each_other(real_client):
    def create_seeded_choices():
        response = real_client.create_chat("Tell me a story.", n=3, seed=7, temperature=1.3, max_tokens=8)
        return [choice.message.content for choice in response.choices]

    sequential = create_seeded_choices()
    with real_client.send_without_reading(CHAT, messages=build_user_messages("Go on."), n=2, ignore_eos=True):
        assert create_seeded_choices() == sequential
    assert len(set(sequential)) == 3


@pytest.mark.parametrize("method", GENERAL_METHODS)
def test_top_k_1_with_five_logprobs_gives_finite_numbers(real_client, method):
    choice = real_client.create_chat(
        QUESTION, decoding=method, top_k=1, logprobs=True, top_logprobs=5, max_tokens=4
    ).choices[0]
    for entry in choice.logprobs.content:
        logprobs = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(logprobs) == 5
        assert all(-9999 < score <= 0 and math.isfinite(score) for score in logprobs)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, max(logprobs))
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_a_repeated_prompt_is_reported_as_cached_unless_its_salt_differs(real_client):
    def count_cached_tokens(salt):
        response = real_client.create_chat(
            "Count with me: " + "one two three " * 30, cache_salt=salt, max_tokens=1
        )
        return response.usage.prompt_tokens_details.cached_tokens

    assert count_cached_tokens("tenant a") == 0
    assert count_cached_tokens("tenant a") > 64
    misses = real_client.read_metrics()['sharpserve_entropy_cache_misses_total{method="activation"}']
    assert count_cached_tokens("tenant b") == 0
    assert (
        real_client.read_metrics()['sharpserve_entropy_cache_misses_total{method="activation"}'] == misses + 1
    )


def test_continue_final_message_extends_the_last_message(real_client):
    messages = [*build_user_messages(QUESTION), {"role": "assistant", "content": "The capital of France is"}]
    response = real_client.create_chat(messages=messages, continue_final_message=True, **GREEDY)
    assert response.choices[0].message.content.startswith(" Paris")


def test_context_overflow_has_the_code_and_the_message_that_clients_match(real_client):
    for word_count in (2000, 500_000):
        with pytest.raises(openai.BadRequestError) as caught:
            real_client.sdk.chat.completions.create(
                model=real_client.model, messages=build_user_messages("word " * word_count)
            )
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
        assert caught.value.body["message"].startswith("This model's maximum context length is 1024")
