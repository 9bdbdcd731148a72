import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.confidence.grounding.prompt_alignment import NO_SENTENCE, align_prompt_tokens
from sharpserve.confidence.grounding.segmentation import segment_prose

ENCODINGS = [str, json.dumps, lambda text: json.dumps(text, ensure_ascii=False)]
FRAGMENTS = ["It", " is", ". ", "\n", " ", "- ", "。", "桥", "😀", '"', "\\"]


def align_tokens(tokens, sources):
    return align_prompt_tokens(tokens, sources, list(map(segment_prose, sources))).tolist()


def test_a_token_belongs_to_the_sentence_that_it_overlaps():
    tokens = [b"<doc>", b" Go", b".\n", b"\n", b"- ", b"Stop", b"!</", b"doc>", b"Wait"]
    assert align_tokens(tokens, ["Wait", "", "  Go.\n\n- Stop!\n"]) == [-1, 1, 1, -1, -1, 2, 2, -1, 0]


@pytest.mark.parametrize("prompt", [b"Go now. Go now.", b"GO NOW.", b"Go", b""])
def test_an_ambiguous_or_changed_source_is_not_aligned(prompt):
    assert align_tokens([prompt], ["Go now."]) == [NO_SENTENCE]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20), st.sampled_from(ENCODINGS), st.integers(1, 4))
def test_each_sentence_gets_its_own_tokens_under_any_encoding(fragments, encode, token_length):
    source = f"Start {''.join(fragments)}"
    prompt = f"<{encode(source.strip())}>".encode()
    tokens = [prompt[start:stop] for start, stop in pairwise(range(0, len(prompt) + 5, token_length))]
    byte_indices = align_tokens([bytes([byte]) for byte in prompt], [source])
    for index, sentence in enumerate(segment_prose(source)):
        text = bytes(
            byte for byte, actual in zip(prompt, byte_indices, strict=True) if actual == index
        ).decode()
        assert text == (sentence.text if encode is str else encode(sentence.text)[1:-1])
    for position, index in enumerate(align_tokens(tokens, [source])):
        overlapped = byte_indices[position * token_length :][:token_length]
        assert index == max(overlapped, default=NO_SENTENCE) or not tokens[position]
