"""Which tokens of an output are scored, and whether the output is complete."""

import copy

import numpy as np
import pytest
from transformers import AutoTokenizer

from sharpserve.confidence.trace import MAX_SCORED_TOKENS, TokenStats
from sharpserve.engine.execution.trace_builder import TraceBuilder
from sharpserve.engine.request import EngineRequest
from sharpserve.server.inputs.json_schemas import convert_to_lark
from tests.support.scripted_engine import build_served_model
from tests.support.tiny_models import SMOLLM

pytestmark = pytest.mark.slow

EOS = "<|im_end|>"


@pytest.fixture(scope="module")
def model():
    return build_served_model(AutoTokenizer.from_pretrained(SMOLLM))


def build_trace(model, output, prompt="Who?", grammar=None, has_stop_string=False):
    """Also returns the text of the scored tokens. Each token's statistics and features hold its id."""
    request = EngineRequest(
        prompt=model.tokenizer.encode(prompt), method=None, grammar=grammar, confidence=True
    )
    builder = TraceBuilder(request, model)
    for token in model.tokenizer.encode(output):
        builder.add_token(token, TokenStats(-0.5, 0.0, token), np.full(4, token, np.float32))
    trace = builder.build_trace(has_stop_string=has_stop_string, is_steered=False)
    scored_tokens = [stats.contextual_entropy for stats in trace.token_stats]
    assert scored_tokens == ([] if trace.projections is None else trace.projections[:, 0].tolist())
    return trace, model.tokenizer.decode(scored_tokens)


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        ("Who?", f"\n<think>\n{'Hm. ' * MAX_SCORED_TOKENS}\n</think>\n\nAda{EOS}", f"Ada{EOS}"),
        ("Who?<think>\n", f"Hm.</think> Ada{EOS}", f" Ada{EOS}"),
        ("Who?", f"[THINK]Hm.[/THINK]Ada{EOS}", f"Ada{EOS}"),
        ("Who?", f"A <think> tag{EOS}", f"A <think> tag{EOS}"),
        ("Who?", f"<think>Ada{EOS}", ""),
        ("Who?", "<think>Ada</think>\n", ""),
    ],
)
def test_reasoning_is_not_scored(model, prompt, output, expected):
    trace, scored_text = build_trace(model, output, prompt)
    assert (scored_text, trace.text) == (expected, expected.removesuffix(EOS))
    assert trace.is_complete == bool(expected)


def test_tokens_that_the_grammar_forced_are_not_scored(model):
    schema = {"type": "object", "properties": {"long_key": {"type": "string"}}, "required": ["long_key"]}
    grammar = model.grammar_compiler.compile(f"start: {convert_to_lark(schema, lenient=False)}")
    trace, scored_text = build_trace(model, f'{{"long_key": "Ada"}}{EOS}', grammar=grammar)
    assert (scored_text, trace.is_constrained) == ('Ada"}', True)


def test_an_answer_that_continues_past_eos_is_incomplete(model):
    assert not build_trace(model, f"Ada{EOS} Bo{EOS}")[0].is_complete


def test_a_line_break_ends_the_answer_only_without_a_chat_template(model):
    base_model = build_served_model(copy.copy(model.tokenizer))
    base_model.tokenizer.chat_template = None
    cases = [(base_model, "Ada\n"), (base_model, "Ada of"), (model, "Ada\n")]
    traces = [build_trace(*case, has_stop_string=True)[0] for case in cases]
    assert [trace.is_complete for trace in traces] == [True, False, False]
