"""Text completions and the tokenizer routes, from a real model."""

import pytest

from tests.support.api_client import COMPLETIONS, GENERAL_METHODS, build_user_messages, parse_error

TEXT = (
    "The river Seine flows through Paris, the capital of France, and reaches the sea at Le Havre. Barges "
    "have carried grain, wine and stone along it for two thousand years, and today they carry tourists. "
    "Thirty-seven bridges cross it within the city, and the oldest of them is called the New Bridge."
)
GREEDY = {"temperature": 0, "max_tokens": 4}


def get_prompt_logprobs(client, prompt, **body):
    body = {"echo": True, "logprobs": 1, "max_tokens": 0} | body
    return client.post_json(COMPLETIONS, prompt=prompt, **body)["choices"][0]["logprobs"]["token_logprobs"]


def test_text_ids_and_lists_of_either_are_the_same_prompts(real_client):
    texts = ["The capital of France is", "One, two, three,"]
    ids = [real_client.tokenize_text(text) for text in texts]
    expected = [real_client.create_completion(text, **GREEDY).choices[0].text for text in texts]
    assert expected[0].startswith(" Paris")
    assert real_client.create_completion(ids[0], **GREEDY).choices[0].text == expected[0]
    for batch in (texts, ids):
        response = real_client.sdk.completions.create(model=real_client.model, prompt=batch, n=2, **GREEDY)
        assert [(choice.index, choice.text) for choice in response.choices] == list(
            enumerate([expected[0]] * 2 + [expected[1]] * 2)
        )
        assert response.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_concatenates_to_the_complete_response(real_client, echo):
    body = {
        "model": real_client.model,
        "prompt": "Caf\u00e9 \U0001f992 is",
        "echo": echo,
        "logprobs": 2,
        **GREEDY,
    }
    complete = real_client.sdk.completions.create(**body).choices[0]
    first, *rest = real_client.sdk.completions.create(**body, stream=True)
    choices = [chunk.choices[0] for chunk in (first, *rest)]
    assert "".join(choice.text for choice in choices) == complete.text
    for field in ("tokens", "text_offset"):
        assert [item for choice in choices for item in getattr(choice.logprobs, field)] == getattr(
            complete.logprobs, field
        )
    assert first.decoding["method"] == "activation"
    assert choices[-1].finish_reason == "length"


def test_echo_returns_the_prompt_with_offsets_into_the_text(real_client):
    prompt = "Caf\u00e9 au lait is"
    choice = real_client.post_json(COMPLETIONS, prompt=prompt, echo=True, logprobs=0, **GREEDY)["choices"][0]
    logprobs = choice["logprobs"]
    assert choice["text"].startswith(prompt)
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)


def test_max_tokens_0_only_scores(real_client):
    response = real_client.create_completion(
        real_client.tokenize_text("Hello there"), echo=True, max_tokens=0
    )
    assert (response.choices[0].text, response.choices[0].finish_reason) == ("Hello there", "length")
    assert response.usage.completion_tokens == 0
    assert get_prompt_logprobs(real_client, [100]) == [None]


def test_echo_has_an_entry_for_the_new_token_even_when_it_is_eos(real_client):
    prompt, (eos,) = real_client.tokenize_text("Hello there"), real_client.tokenize_text("<|im_end|>")
    assert (
        len(get_prompt_logprobs(real_client, [prompt], max_tokens=1, logit_bias={eos: 100}))
        == len(prompt) + 1
    )


@pytest.fixture(scope="module")
def cached_prompt(real_client):
    """Every method has run on it, so the caches hold the entries of each."""
    prompt = real_client.tokenize_text(TEXT)
    for method in GENERAL_METHODS:
        real_client.create_completion(prompt, decoding=method, max_tokens=1)
    return prompt


@pytest.mark.parametrize("method", GENERAL_METHODS)
def test_prompt_logprobs_are_the_same_with_warm_and_cold_caches(real_client, cached_prompt, method):
    prompt = cached_prompt
    cold = get_prompt_logprobs(real_client, prompt, decoding=method, cache_salt=f"cold {method}")
    half = len(prompt) // 2
    assert get_prompt_logprobs(real_client, prompt, decoding=method) == pytest.approx(cold, abs=1e-3)
    assert get_prompt_logprobs(real_client, prompt, decoding=method) == pytest.approx(cold, abs=1e-3)
    assert get_prompt_logprobs(real_client, prompt[:half], decoding=method) == pytest.approx(
        cold[:half], abs=1e-3
    )
    assert (method == "plain") == (
        get_prompt_logprobs(real_client, prompt, decoding="plain") == pytest.approx(cold, abs=1e-3)
    )


@pytest.mark.parametrize("max_tokens", [None, 10**6])
def test_generation_stops_at_the_context_length(real_client, max_tokens):
    response = real_client.create_completion(
        [100] * 1020, max_tokens=max_tokens, ignore_eos=True, decoding="plain"
    )
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (4, "length")


def test_the_tokenizer_routes_agree_with_the_tokenizer(real_client, tokenizer):
    text = "Hello \U0001f992<|im_end|>"
    response = real_client.post_json("/tokenize", prompt=text, return_token_strs=True)
    assert response["tokens"] == tokenizer.encode(text)
    assert (response["count"], response["max_model_len"]) == (len(response["token_strs"]), 1024)
    assert real_client.post_json("/detokenize", tokens=response["tokens"]) == {"prompt": text}
    chat = tokenizer.apply_chat_template(
        build_user_messages("Hi"), add_generation_prompt=True, return_dict=False
    )
    assert real_client.post_json("/tokenize", messages=build_user_messages("Hi"))["tokens"] == chat
    assert real_client.http.get("/tokenizer_info").json()["eos_token"] == tokenizer.eos_token
    assert parse_error(real_client.post("/tokenize"))["param"] == "prompt"


def test_invalid_prompts_are_rejected_without_affecting_a_running_stream(real_client):
    body = {"model": real_client.model, "prompt": "Once upon a time", "temperature": 0, "max_tokens": 16}
    stream = real_client.sdk.completions.create(**body, stream=True)
    first = next(stream)
    invalid_id = 49152
    for invalid_body, param in [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": ["fine", ""]}, "prompt"),
        ({"prompt": [[1, 2], [3, invalid_id]]}, "prompt"),
        ({"prompt": [5, -1]}, "prompt[1]"),
        ({"prompt": "a", "logit_bias": {invalid_id: 1}}, "logit_bias"),
        ({"prompt": "a", "logit_bias": {-1: 1}}, "logit_bias"),
        ({"prompt": "a", "stop_token_ids": [invalid_id]}, "stop_token_ids"),
        ({"prompt": "a", "decoding": {"prompt_length": 2}}, "decoding.prompt_length"),
    ]:
        assert parse_error(real_client.post(COMPLETIONS, stream=True, **invalid_body))["param"] == param
    assert parse_error(real_client.post("/detokenize", tokens=[invalid_id]))["param"] == "tokens"
    text = "".join(chunk.choices[0].text for chunk in (first, *stream))
    assert text == real_client.sdk.completions.create(**body).choices[0].text
