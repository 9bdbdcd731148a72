import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaTokenizer

from sharpserve.engine.text.detokenizer import Detokenizer, get_token_bytes_table

hypothesis_settings = settings(max_examples=150, derandomize=True, deadline=None)


@pytest.fixture(scope="module")
def byte_level():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's tokenizer class on a tiny vocabulary: a space marker, and byte fallback."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {name: token for token, name in enumerate(names)}
    return LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")])


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def detokenize(tokenizer, tokens, *, context=(), stop=(), skip_special_tokens=True, min_tokens=0):
    """The deltas emitted for `tokens`, and whether a stop string ended them."""
    detokenizer = Detokenizer(tokenizer, context, stop=stop, skip_special_tokens=skip_special_tokens)
    deltas = []
    for count, token in enumerate(tokens):
        deltas.append(detokenizer.add_token(token, may_stop=count >= min_tokens))
        if detokenizer.is_stopped:
            break
    return [*deltas, detokenizer.flush_text()], detokenizer.is_stopped


@pytest.mark.slow
@hypothesis_settings
@given(text=st.text())
def test_the_deltas_join_to_the_tokenizers_own_decoding(tokenizer, text):
    tokens = encode(tokenizer, text)
    deltas, _ = detokenize(tokenizer, tokens)
    assert "".join(deltas) == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
@hypothesis_settings
@given(tokens=st.lists(st.integers(17, 400) | st.integers(17, 49151), max_size=20))
def test_any_tokens_decode_as_the_tokenizer_decodes_them(byte_level, tokens):
    assert "".join(detokenize(byte_level, tokens)[0]) == byte_level.decode(tokens)


def test_truncation_at_any_token_emits_no_partial_character(tokenizer):
    text = "a 🦒 b 龘"
    tokens = encode(tokenizer, text)
    vocabulary = get_token_bytes_table(tokenizer)
    for length in range(1, len(tokens) + 1):
        deltas, _ = detokenize(tokenizer, tokens[:length])
        assert text.startswith("".join(deltas[:-1]))
        raw = b"".join(
            vocabulary.get_bytes(token, is_first=index == 0) for index, token in enumerate(tokens[:length])
        )
        assert "".join(deltas) == raw.decode(errors="replace")


def test_a_completion_keeps_its_leading_space_and_a_chat_output_does_not(sentencepiece):
    prompt, output = encode(sentencepiece, "a"), encode(sentencepiece, "b")
    assert "".join(detokenize(sentencepiece, output, context=prompt)[0]) == " b"
    assert "".join(detokenize(sentencepiece, output)[0]) == "b"


def test_a_character_that_starts_in_the_prompt_is_completed(byte_level):
    first, *rest = encode(byte_level, "🦒")
    assert "".join(detokenize(byte_level, rest, context=[first])[0]) == "🦒"


def test_ids_past_the_tokenizer_have_no_text(byte_level):
    assert detokenize(byte_level, [len(byte_level) + 5])[0] == ["", ""]


@pytest.mark.slow
@hypothesis_settings
@given(text=st.text("ab ", max_size=24), stop=st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3))
def test_text_ends_where_a_stop_string_starts(byte_level, text, stop):
    deltas, is_stopped = detokenize(byte_level, encode(byte_level, text), stop=stop)
    emitted_text = "".join(deltas)
    assert is_stopped == any(marker in text for marker in stop)
    assert not any(marker in emitted_text for marker in stop)
    assert (
        any(text.startswith(emitted_text + marker) for marker in stop) if is_stopped else emitted_text == text
    )


def test_a_partial_stop_string_is_emitted_once_it_cannot_match(byte_level):
    deltas, is_stopped = detokenize(byte_level, encode(byte_level, "one two three"), stop=[" two four"])
    assert (deltas, is_stopped) == (["one", "", " two three", ""], False)


def test_stop_strings_are_ignored_before_min_tokens(byte_level):
    deltas, is_stopped = detokenize(
        byte_level, encode(byte_level, "a, b, c"), stop=[",", ", z"], min_tokens=2
    )
    assert ("".join(deltas), is_stopped) == ("a, b", True)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user"])
def test_a_special_token_can_be_part_of_a_stop_string(byte_level, stop, skip):
    tokens = encode(byte_level, "Hi<|im_start|>user\nmore")
    deltas, is_stopped = detokenize(byte_level, tokens, stop=[stop], skip_special_tokens=skip)
    assert ("".join(deltas), is_stopped) == ("Hi", True)


@pytest.mark.parametrize(("skip", "emitted_text"), [(True, "Hisystem"), (False, "Hi<|im_start|>system")])
def test_special_tokens_are_emitted_only_if_requested(byte_level, skip, emitted_text):
    tokens = encode(byte_level, "Hi<|im_start|>system")
    assert (
        "".join(detokenize(byte_level, tokens, stop=["<|im_start|>user"], skip_special_tokens=skip)[0])
        == emitted_text
    )


@pytest.mark.parametrize("stop", [[], ["aab"], ["橋很藍。 It is", ". Bye"]])
def test_a_restored_detokenizer_continues_like_the_original(tokenizer, stop):
    text = "Yes, it is. aaaa 橋很藍。" + tokenizer.eos_token * 30 + " It was. Bye 🙂 aab"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    for count in range(len(tokens)):
        original, restored = (
            Detokenizer(tokenizer, [], stop=stop, skip_special_tokens=True) for _ in range(2)
        )
        for token in tokens[:count]:
            original.add_token(token, may_stop=False)
        restored.restore_state(tokens[:count])
        assert list(map(restored.add_token, tokens[count:])) == list(map(original.add_token, tokens[count:]))
