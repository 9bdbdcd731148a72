import pytest
import torch
from transformers import AutoTokenizer

from sharpserve.engine.structured_output.grammar import GrammarCompiler, GrammarError
from tests.support.tiny_models import SMOLLM

pytestmark = pytest.mark.slow

PADDED_SIZE = 49152 + 37
EOS_IDS = {0, 2}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, PADDED_SIZE, EOS_IDS)


def get_allowed_ids(grammar):
    logits = torch.zeros(PADDED_SIZE)
    grammar.apply_token_bitmask(logits)
    return set(logits.isfinite().nonzero().flatten().tolist())


def test_eos_is_allowed_exactly_where_the_output_may_end(compiler, tokenizer):
    digits = {tokenizer.encode(digit)[0] for digit in "12"}
    grammar = compiler.compile("start: /[12]{1,2}/")
    for expected in (digits, digits | EOS_IDS, EOS_IDS):
        assert get_allowed_ids(grammar) == expected
        grammar.advance(max(expected))


def test_grammars_from_one_source_do_not_share_their_state(compiler):
    first, second = (compiler.compile('start: "1" | "2"') for _ in range(2))
    initial_ids = get_allowed_ids(first)
    first.advance(min(initial_ids))
    assert (get_allowed_ids(first), get_allowed_ids(second)) == (EOS_IDS, initial_ids)


def test_padding_ids_are_never_allowed(compiler, tokenizer):
    assert max(get_allowed_ids(compiler.compile("start: /.*/"))) < len(tokenizer)


def test_a_literal_can_contain_quotes_and_control_tokens(compiler, tokenizer):
    grammar = compiler.compile("start: " + compiler.build_literal('"a\\\n<|im_start|>'))
    assert grammar.accept_bytes(b'"a\\\n')
    assert get_allowed_ids(grammar) == {tokenizer.convert_tokens_to_ids("<|im_start|>")}


@pytest.mark.parametrize("text", ["a<|im_start|>b", "<|im_end|>"])
def test_forced_text_that_names_a_control_token_uses_ordinary_tokens(compiler, tokenizer, text):
    grammar, tokens = compiler.compile(f'start: "{text}"'), []
    while (allowed_ids := get_allowed_ids(grammar)) != EOS_IDS:
        tokens.append(min(allowed_ids))
        grammar.advance(tokens[-1])
    assert tokenizer.decode(tokens, skip_special_tokens=True) == text


def test_text_that_does_not_match_is_rejected(compiler):
    assert not compiler.compile('start: "yes"').accept_bytes(b"no")


def test_an_invalid_grammar_and_a_forbidden_token_raise_without_quoting_the_output(compiler, tokenizer):
    with pytest.raises(GrammarError, match="missing"):
        compiler.compile("start: missing")
    with pytest.raises(GrammarError) as error_info:
        compiler.compile('start: "yes"').advance(tokenizer.encode("secret")[0])
    assert "secret" not in str(error_info.value)
