"""Passages from a user's documents, and the examples that are constructed from them."""

import json
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.confidence.grounding.segmentation import segment_prose
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.grounding.contrast_pairs import build_contrast_examples
from sharpserve.evaluation.grounding.passages import load_passages

PARAPHRASES = {
    "The bridge opened to traffic in 1987.": "Traffic first used the bridge in 1987.",
    "Its designer was the engineer Ilse Brandt.": "The engineer Ilse Brandt designed it.",
    "Cyclists ride along a separate lane, which closes during heavy winter storms.": (
        "A separate lane for cyclists closes during heavy winter storms."
    ),
    "Painters renew the coating every spring.": "Every spring the coating is renewed by painters.",
}
PASSAGE = " ".join(PARAPHRASES)
OTHER_PASSAGE = "Ask for Tomas Reyes."


def build_examples(passage, paraphrases, seed=0):
    def generate_texts(requests):
        return [paraphrases.get(request.partition("\n\n")[2], "") for request in requests]

    return build_contrast_examples([passage, OTHER_PASSAGE], generate_texts, seed)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1000))
def test_a_claim_has_both_labels_and_is_supported_only_with_its_evidence(seed):
    evidence_by_claim, labels = {claim: text for text, claim in PARAPHRASES.items()}, defaultdict(set)
    examples = build_examples(PASSAGE, PARAPHRASES, seed)
    for example in examples:
        for span in segment_prose(example.response):
            is_supported = (span.start, span.end) not in example.unsupported_ranges
            assert is_supported == (evidence_by_claim[span.text] in example.documents[0].text)
            labels[span.text].add(is_supported)
    assert labels == {claim: {False, True} for claim in evidence_by_claim}
    assert (len(examples), sum(example.is_supported for example in examples)) == (7, 3)


@pytest.mark.parametrize(
    "response",
    [
        "The bridge opened in 1950.",
        "The bridge in Leeds opened in 1987.",
        "Sure! It opened in 1987.",
        "Cats purr.",
    ],
)
def test_an_unfaithful_paraphrase_is_replaced_by_its_sentence_with_a_changed_value(response):
    sentence = "The bridge opened to traffic in 1987."
    unsupported, supported = build_examples(sentence, {sentence: response})
    assert unsupported.response == supported.response == supported.documents[0].text == sentence
    assert unsupported.documents[0].text.startswith("The bridge opened to traffic in 19")
    assert "1987" not in unsupported.documents[0].text


def test_a_claim_that_another_sentence_supports_is_omitted():
    passage = "The bridge opened to traffic in 1987. Since 1987 the bridge has carried traffic."
    assert build_examples(passage, PARAPHRASES) == []


def test_a_directory_is_read_without_markup_hidden_files_or_test_rows(tmp_path):
    (tmp_path / "a.md").write_text(
        "# Tolls\n\nCars pay **$2**\nat the [gate](x.md).\n\n```\ncode\n```\n- Bikes\n"
    )
    rows = [{"text": "From a row."}, {"text": "From a row."}, {"context": "Held out.", "split": "test"}]
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / ".hidden.txt").write_text("Hidden.")
    (tmp_path / "image.png").write_bytes(b"\x89PNG")
    assert load_passages([str(tmp_path)]) == ["Tolls\nCars pay $2 at the gate.\nBikes\nFrom a row."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_long_paragraph_is_split_between_sentences(tmp_path, encoding):
    sentences = [f"Café {index} opens at noon." for index in range(60)]
    (tmp_path / "a.txt").write_bytes("\r\n".join(sentences).encode(encoding))
    passages = load_passages([str(tmp_path / "a.txt")])
    assert " ".join(passages) == " ".join(sentences)
    assert [(len(passage) < 750, passage[-1]) for passage in passages] == [(True, ".")] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF", "Convert other formats"),
        ("a.txt", "Café".encode("utf-16"), "isn't UTF-8"),
        ("a.jsonl", b'{"text": "Yes."}\n{"body": "No."}', "line 2: it needs a string"),
        ("a.txt", None, "doesn't exist"),
    ],
    ids=["format", "binary", "field", "missing"],
)
def test_an_unreadable_file_is_rejected(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(EvaluationError, match=message):
        load_passages([str(tmp_path / name)])
