import json

import pytest

from benchmarks.random_model import save_tokenizer
from benchmarks.support.prompts import create_natural_prompts, load_documents, load_tokenizer

TEXT = " aaab aaac aaab aaad aaab aaac"


def test_prompts_are_excerpts_with_distinct_first_tokens_until_the_text_is_exhausted(tmp_path):
    save_tokenizer(tmp_path, vocab_size=300)
    (tmp_path / "text.txt").write_text(TEXT)
    generate_prompt = create_natural_prompts(str(tmp_path), str(tmp_path / "text.txt"))
    prompts = [generate_prompt(4) for _ in range(3)]
    assert sorted(prompt.split()[0] for prompt in prompts) == ["aaab", "aaac", "aaad"]
    for prompt in prompts:
        assert prompt in TEXT * 2
        assert len(load_tokenizer(str(tmp_path)).encode(prompt).ids) == 4
    with pytest.raises(ValueError, match="too little text"):
        generate_prompt(4)


def test_a_jsonl_file_gives_its_distinct_contexts(tmp_path):
    rows = [{"context": "A"}, {"context": "B"}, {"question": "C"}, {"context": "A"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert load_documents(str(tmp_path / "rows.jsonl")) == ["A", "B"]
