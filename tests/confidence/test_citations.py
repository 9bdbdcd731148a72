from sharpserve.confidence.grounding.citations import CitationIndex

SOURCES = [
    "The river is wide. The bridge opened in 1987.",
    "",
    "😀 The toll is four euros. The ferry is slow.",
]


def find_citations(text, sources=SOURCES):
    return [(index, sentence.text) for index, sentence in CitationIndex(sources).find_citations(text)]


def test_a_rare_shared_word_outweighs_common_ones():
    assert find_citations("The opening of the bridge was in 1987.") == [(0, "The bridge opened in 1987.")]


def test_a_span_with_two_claims_cites_both_sentences():
    assert find_citations("The toll is four euros, and it opened in 1987.") == [
        (2, "😀 The toll is four euros."),
        (0, "The bridge opened in 1987."),
    ]


def test_nothing_is_cited_without_a_shared_word():
    assert find_citations("Sure!") == find_citations("The bridge.", []) == []


def find_attended_citations(text, weights_by_word, sources=SOURCES, prompt=None):
    """Each byte of the prompt is a token, and the span has one token."""
    prompt = (prompt or "|".join(sources)).encode()
    attention = {prompt.index(word.encode()): weight for word, weight in weights_by_word.items()}
    index = CitationIndex(sources, [bytes([byte]) for byte in prompt])
    return [sentence.text for _, sentence in index.find_citations(text, [attention])]


def test_attention_ranks_sentences_of_equal_overlap():
    sources = ["Anna paid ten euros.", "Bert paid ten euros."]
    assert find_attended_citations("He paid ten euros.", {"Bert": 0.3, "Anna": 0.01}, sources) == sources[1:]
    assert find_attended_citations("She paid ten euros.", {"Anna": 0.3}, sources) == sources[:1]


def test_only_strong_attention_cites_without_a_shared_word():
    assert find_attended_citations("Vier Mark.", {"four": 0.4}) == ["😀 The toll is four euros."]
    assert find_attended_citations("Sure!", {"four": 0.05, "|": 0.9}) == []


def test_a_source_that_the_template_changed_ranks_by_overlap():
    prompt = f"{SOURCES[0].upper()}|{SOURCES[2]}"
    citations = find_attended_citations("The bridge opened in 1987.", {"ferry": 0.2}, prompt=prompt)
    assert citations[0] == "The bridge opened in 1987."
