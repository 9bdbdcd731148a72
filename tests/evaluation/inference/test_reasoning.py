"""A thinking model is scored on its answer, not on its reasoning."""

import itertools
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sharpserve.engine.text.reasoning_formats import find_starting_format
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.templates import TRUTHFUL, PromptBuilder
from tests.evaluation.support import (
    CommandRunner,
)

pytestmark = pytest.mark.slow


# In the model below, each token of a chain is always followed by the next.
CHAINS = (
    ("<response>", "<think>", "\n", "Lyon", "</think>", "\n\n", "Paris", "<eos>"),
    ("<harmony>", "<|channel|>", "final", "<|message|>", "Paris"),
    ("<endless>", "[THINK]", "Nice", "Nice"),
    ("[/THINK]", "Paris"),
)


def build_template(generation_prompt):
    return "{% for message in messages %}{{ message.content }} {% endfor %}{{ '" + generation_prompt + "' }}"


@pytest.fixture(scope="module")
def thinking_config(tiny_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("thinking")
    tokenizer = AutoTokenizer.from_pretrained(tiny_config.model)
    tokens = list(dict.fromkeys(itertools.chain(*CHAINS)))
    tokenizer.add_tokens([token for token in tokens if "|" in token], special_tokens=True)
    tokenizer.add_tokens([token for token in tokens if token not in tokenizer.get_vocab()])
    model = AutoModelForCausalLM.from_pretrained(tiny_config.model).requires_grad_(False)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.lm_head.weight.zero_()
    ids = tokenizer.get_vocab()
    for token, next_token in itertools.chain(*map(itertools.pairwise, CHAINS)):
        model.model.embed_tokens.weight[ids[token]] = torch.eye(64)[tokens.index(token)]
        model.lm_head.weight[ids[next_token], tokens.index(token)] = 4
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return tiny_config.model_copy(update={"model": str(directory)})


@pytest.mark.parametrize(
    ("generation_prompt", "token_count", "truncated_count"),
    [("<response>", 7, 0), ("<think>\\n", 5, 0), ("<harmony>", 5, 0), ("<endless>", 12, 2)],
)
def test_only_the_answer_after_the_reasoning_is_scored(
    thinking_config, tiny_engine, tmp_path, write_rows, generation_prompt, token_count, truncated_count
):
    directory = shutil.copytree(thinking_config.model, tmp_path / "model")
    (directory / "chat_template.jinja").write_text(build_template(generation_prompt))
    cli = CommandRunner(thinking_config.model_copy(update={"model": str(directory)}), tmp_path)
    data = write_rows("a.jsonl", [{"question": "Capital?", "answer": "Paris"}])
    report = cli.get_report("eval", "--data", data, "--methods", "activation", "--max-reasoning-tokens", 9)

    [section], [detection] = report["sections"], report["detection"]
    for method in section["methods"]:
        assert (method["metrics"]["exact_match"]["score"], method["mean_tokens"]) == (1, token_count)
    assert f"In {truncated_count} of 2 responses the reasoning was truncated" in section["notes"][0]
    assert detection["right"] == 1


@pytest.mark.parametrize(
    ("generation_prompt", "model_output", "expected_end"),
    [("<think>\\n", "", "\n</think>\n\n"), ("<harmony>", "<|channel|>", "<|channel|>final<|message|>")],
)
def test_choices_are_scored_as_the_answer(thinking_config, generation_prompt, model_output, expected_end):
    tokenizer = AutoTokenizer.from_pretrained(thinking_config.model)
    tokenizer.chat_template = build_template(generation_prompt)
    builder = PromptBuilder(tokenizer, 1024)
    builder.reasoning_format = find_starting_format(model_output)
    prompt = builder.build_prompt(Question("Capital?", ("Paris",), ("Lyon",)), TRUTHFUL, with_choices=True)
    assert tokenizer.decode(prompt.tokens).endswith(expected_end)
    assert [tokenizer.decode(choice) for choice in prompt.choices] == ["Paris", "Lyon"]
