import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.confidence.grounding.segmentation import (
    MAX_SPAN_LENGTH,
    JsonSegmenter,
    ProseSegmenter,
    segment_json,
    segment_prose,
)

FRAGMENTS = ["Dr", "It", "is", "1", ". ", ".", "\n", " ", "- ", "```", "**", "。", "桥", "😀", *'"\\{}[],:']
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\é,]', min_size=1, max_size=4),
    lambda values: (
        st.lists(values, max_size=3) | st.dictionaries(st.text('a~/"', max_size=2), values, max_size=3)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Dr. Lee paid $3.50 on Jan. 5. Was it late? No!",
            ["Dr. Lee paid $3.50 on Jan. 5.", "Was it late?", "No!"],
        ),
        (
            "J. K. Lee used it, e.g. at example.com. It ran.",
            ["J. K. Lee used it, e.g. at example.com.", "It ran."],
        ),
        ("# Steps\n\n1. Open it. Wait.\n2. Go\n  - now\n---\n", ["Steps", "Open it.", "Wait.", "Go", "now"]),
        (
            '**It is red.** He said "Go." It ran.[1] Yes',
            ["**It is red.**", 'He said "Go."', "It ran.[1]", "Yes"],
        ),
        ("Run:\n```\nA. B\n\nC\n```\nDone.", ["Run:", "```\nA. B\n\nC\n```", "Done."]),
        ("It has two\nlanes. 😀 Good.", ["It has two\nlanes.", "😀 Good."]),
        ("桥开通了。他说「好。」它很长", ["桥开通了。", "他说「好。」", "它很长"]),
        ("42. It is even.\n1.\n", ["42.", "It is even.", "1."]),
        (" \n", []),
    ],
)
def test_prose_is_split_into_sentences_and_list_items(text, expected):
    assert [span.text for span in segment_prose(text)] == expected


@pytest.mark.parametrize(("segment", "prefix"), [(segment_prose, ""), (segment_json, '"')])
def test_a_span_has_a_maximum_length(segment, prefix):
    spans = segment(prefix + "a" * (MAX_SPAN_LENGTH + 5))
    assert [len(span.text) for span in spans] == [MAX_SPAN_LENGTH, 5]


@pytest.mark.parametrize(
    ("segmenter_class", "segment"), [(ProseSegmenter, segment_prose), (JsonSegmenter, segment_json)]
)
@settings(derandomize=True, max_examples=100, deadline=None)
@given(chunks=st.lists(st.sampled_from(FRAGMENTS), max_size=30))
def test_offsets_are_exact_and_independent_of_chunking(segmenter_class, segment, chunks):
    text, segmenter = "".join(chunks), segmenter_class()
    spans = [span for chunk in chunks for span in segmenter.add_text(chunk)] + list(segmenter.flush_text())
    assert spans == segment(text)
    assert all(text[span.start : span.end] == span.text for span in spans)
    assert all(first.end <= second.start for first, second in pairwise(spans))


def test_a_pointer_is_bounded_and_encodable():
    [deep], [surrogate] = segment_json("[" * 4000 + "1"), segment_json('{"\\ud83d": 1}')
    assert (deep.path, surrogate.path) == ("/0" * 256, "/\\ud83d")


def iter_leaves(value, pointer=""):
    if not isinstance(value, dict | list):
        yield pointer, json.dumps(value)[1:-1] if isinstance(value, str) else json.dumps(value)
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from iter_leaves(child, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(JSON_VALUES, st.sampled_from([None, 1]))
def test_each_json_leaf_has_its_pointer(value, indent):
    spans = segment_json(json.dumps(value, indent=indent))
    assert [(span.path, span.text) for span in spans] == list(iter_leaves(value))
