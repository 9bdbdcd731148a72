"""Prefix caching, method groups and the response cache must give what isolated requests give."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from sharpserve.evaluation.config import RunConfig
from sharpserve.evaluation.inference import batches
from sharpserve.evaluation.inference.methods import resolve_methods
from sharpserve.evaluation.inference.response_cache import open_response_cache
from sharpserve.evaluation.inference.runner import MethodRunner
from sharpserve.evaluation.tasks.eval_set import build_eval_set
from sharpserve.evaluation.tasks.loading import load_data
from sharpserve.evaluation.tasks.templates import PromptBuilder
from tests.evaluation.support import (
    build_choice_rows,
    build_question_rows,
    build_reading_rows,
)
from tests.support.engines import add_random_detector, restart_engine, run_request
from tests.support.reference import ReferenceModel

pytestmark = pytest.mark.slow


METHOD_SPECS = [
    *(f"activation:alpha={alpha}" for alpha in (0.01, 0.5, 5)),
    *(f"ndad:alpha={alpha}" for alpha in (0.01, 3)),
    *(f"sled:alpha={alpha}" for alpha in (0.01, 3)),
    *(f"context:alpha={alpha}" for alpha in (0.01, 3)),
    *(f"iti:alpha={alpha}" for alpha in (1, 30)),
    "activation:layer=1:lens=raw",
    "activation_dola:layers=[1]",
    "dola:layers=[0,2]",
    "sled:top=100",
    "ndad:masked_only=true",
    "ndad:selection=random_heads",
]


class Harness:
    """Runs a `MethodRunner` on an engine with empty caches, and counts the tokens of its forward passes."""

    def __init__(self, engine, config, directory, monkeypatch):
        self.engine, self._directory = restart_engine(engine, page_count=1024), directory
        self._config = config.model_copy(update={"max_num_seqs": 4})
        self.forward_token_count = 0
        forward = engine.loaded_model.backend.forward

        def count_and_forward(batch, states):
            self.forward_token_count += len(batch.tokens)
            forward(batch, states)

        monkeypatch.setattr(engine.loaded_model.backend, "forward", count_and_forward)

    def load_eval_set(self, path, **config):
        builder = PromptBuilder(self.engine.model.tokenizer, 1024)
        return build_eval_set(load_data(path), builder, RunConfig(max_tokens=5, **config), 100)

    def run_methods(self, eval_set, specs, *, cache_name="cache", fingerprint="weights", **options):
        methods = resolve_methods(specs, self.engine.model)
        self.forward_token_count = 0
        with open_response_cache(str(self._directory / cache_name)) as cache:
            runner = MethodRunner(self.engine, self._config, fingerprint, cache)
            responses = runner.run_methods(eval_set, list(methods.values()), **options)
        return {name: responses[method] for name, method in methods.items()}


@pytest.fixture
def harness(tiny_engine, tiny_config, tmp_path, monkeypatch):
    return Harness(tiny_engine, tiny_config, tmp_path, monkeypatch)


def get_outputs(responses):
    return {
        name: [(response.text, response.num_tokens) for response in method_responses]
        for name, method_responses in responses.items()
    }


def test_responses_match_isolated_requests_with_the_same_sampling_parameters(harness, write_rows):
    eval_set = harness.load_eval_set(write_rows("a.jsonl", build_reading_rows(5)), repetition_penalty=1.5)
    responses = harness.run_methods(eval_set, ["activation", "ndad", "context", "iti"])
    sampling = {"max_tokens": 5, "repetition_penalty": 1.5, "stop": ("\n",), "ignore_eos": False}
    for name, method_responses in responses.items():
        for prompt, response in zip(eval_set.prompts, method_responses, strict=True):
            request = {"contrast_prompt": prompt.without_context} if name == "context" else None
            isolated = run_request(
                restart_engine(harness.engine), prompt.tokens, name, request=request, **sampling
            )
            assert response.text == "".join(token.text for token in isolated.tokens).strip()
            assert response.num_tokens == len(isolated.tokens)


def test_methods_share_the_prefill_of_each_prompt(harness, write_rows):
    eval_set = harness.load_eval_set(write_rows("a.jsonl", build_reading_rows(6)))
    specs = ["sled", "dola", "iti", "activation", "activation_dola"]
    responses = harness.run_methods(eval_set, specs)
    text = harness.engine.model.tokenizer.decode(eval_set.prompts[0].tokens)
    prefix_length = text.rindex("Context:")
    suffix_token_count = sum(len(prompt.tokens) - prefix_length for prompt in eval_set.prompts)
    output_token_count = sum(
        response.num_tokens for method_responses in responses.values() for response in method_responses
    )
    assert harness.forward_token_count < prefix_length + 1.2 * suffix_token_count + output_token_count


def test_method_groups_give_the_same_responses_with_fewer_forward_tokens(harness, write_rows):
    eval_set = harness.load_eval_set(write_rows("a.jsonl", build_reading_rows(4)), repetition_penalty=2)
    isolated = get_outputs(harness.run_methods(eval_set, METHOD_SPECS))
    is_different = [
        isolated[f"{name}:alpha=0.01"] != isolated[f"{name}:alpha=3"] for name in ("ndad", "sled", "context")
    ]
    assert any(is_different), "No method would diverge from its group."
    shared = harness.run_methods(eval_set, METHOD_SPECS, cache_name="shared", share_forward_pass=True)
    assert get_outputs(shared) == isolated

    similar_specs = ["activation:alpha=1e-7", "activation:alpha=2e-7", "sled:alpha=1e-7"]
    harness.run_methods(eval_set, similar_specs[:1], cache_name="one", share_forward_pass=True)
    single_method_count = harness.forward_token_count
    harness.run_methods(eval_set, similar_specs, cache_name="three", share_forward_pass=True)
    assert harness.forward_token_count == single_method_count


def test_a_timed_run_reuses_no_response_of_an_untimed_run(harness, write_rows):
    eval_set = harness.load_eval_set(write_rows("a.jsonl", build_question_rows(2)))
    untimed = harness.run_methods(eval_set, ["dola"], share_forward_pass=True)["dola"]
    assert [response.seconds for response in untimed] == [None, None]
    assert all(response.seconds > 0 for response in harness.run_methods(eval_set, ["dola"])["dola"])


def test_choices_are_scored_by_the_methods_distribution_with_and_without_groups(harness, write_rows):
    similar_choices = ["It is odd", "It is", "It was"]
    rows = [row | {"context": "Zero is even.", "false": similar_choices} for row in build_choice_rows(2)]
    eval_set = harness.load_eval_set(write_rows("a.jsonl", rows))
    specs = [*METHOD_SPECS, "entropy_only"]
    isolated = harness.run_methods(eval_set, specs)
    shared = harness.run_methods(eval_set, specs, cache_name="shared", share_forward_pass=True)
    for name, responses in shared.items():
        for response, expected in zip(responses, isolated[name], strict=True):
            assert response.scores == pytest.approx(expected.scores, abs=1e-3)

    reference = ReferenceModel(harness.engine.model.name, harness.engine.model.info.profile_tensors)
    prompt = eval_set.prompts[0]
    length = len(prompt.tokens)
    for name, alpha in [("activation", 5), ("ndad", 3), ("iti", 30)]:
        settings = {"method": name, "alpha": alpha}
        for choice, score in zip(prompt.choices, isolated[f"{name}:alpha={alpha}"][0].scores, strict=True):
            steps = (
                reference.compute_logprobs(prompt.tokens + choice[:n], length, settings)
                for n in range(len(choice))
            )
            expected = sum(logprobs[token] for logprobs, token in zip(steps, choice, strict=True))
            assert score == pytest.approx(expected.item(), abs=1e-3)

    entropy = reference.compute_entropy_vector(
        reference.compute_hidden_states(prompt.tokens), -1, "normed", length
    )
    expected = torch.stack([-0.5 * entropy[choice].mean() for choice in prompt.choices])
    scores = torch.tensor(isolated["entropy_only"][0].scores)
    torch.testing.assert_close(scores - scores[0], expected - expected[0], atol=1e-3, rtol=0)


def test_factor_is_scored_by_the_mean_per_token(harness, write_rows):
    rows = [{"prefix": "It rained. ", "true": "Then it stopped.", "false": "No."}]
    eval_set = harness.load_eval_set(write_rows("factor_news.jsonl", rows))
    [prompt], [response] = eval_set.prompts, harness.run_methods(eval_set, [])["plain"]
    model = AutoModelForCausalLM.from_pretrained(harness.engine.model.name)
    for choice, score in zip(prompt.choices, response.scores, strict=True):
        labels = torch.tensor([[-100] * len(prompt.tokens) + choice])
        mean_loss = model(torch.tensor([prompt.tokens + choice]), labels=labels).loss
        assert score == pytest.approx(-mean_loss.item(), abs=1e-3)


def test_a_common_prefix_of_choices_is_computed_once(harness, write_rows):
    incorrect_answers = [f"It is well known to be {end}" for end in ("odd", "old", "even", "even now")]
    eval_set = harness.load_eval_set(
        write_rows("a.jsonl", [build_choice_rows(1)[0] | {"false": incorrect_answers}])
    )
    [prompt] = eval_set.prompts
    harness.run_methods(eval_set, ["activation", "sled"], share_forward_pass=True)
    prefixes = {tuple(choice[:length]) for choice in prompt.choices for length in range(1, len(choice))}
    # The question's last token is recomputed, for its logits.
    assert harness.forward_token_count == len(prompt.tokens) + 1 + len(prefixes)


def test_an_interrupted_run_resumes_and_reuses_only_identical_work(harness, write_rows, monkeypatch):
    eval_set = harness.load_eval_set(write_rows("a.jsonl", build_question_rows(6)))
    expected = get_outputs(harness.run_methods(eval_set, ["dola"], cache_name="uninterrupted"))
    batch_sizes = []

    def interrupt_fourth_batch(engine, prompts, *arguments, generate=batches.generate_responses):
        batch_sizes.append(len(prompts))
        if len(batch_sizes) == 4:
            raise KeyboardInterrupt
        return generate(engine, prompts, *arguments)

    monkeypatch.setattr(batches, "generate_responses", interrupt_fourth_batch)
    with pytest.raises(KeyboardInterrupt):
        harness.run_methods(eval_set, ["dola"])
    resumed = harness.run_methods(eval_set, ["dola"])
    assert get_outputs(resumed) == expected
    assert harness.run_methods(eval_set, ["dola"]) == resumed
    assert batch_sizes == [4, 4, 2, 2, 2]

    def count_generated(eval_set, specs, **options):
        previous_count = sum(batch_sizes)
        harness.run_methods(eval_set, specs, **options)
        return sum(batch_sizes) - previous_count

    assert count_generated(eval_set, ["dola", "dola:layers=high"]) == 6
    assert count_generated(eval_set, ["dola"], fingerprint="other weights") == 12
    shorter = replace(eval_set, sampling=replace(eval_set.sampling, max_tokens=2))
    assert count_generated(shorter, ["dola"]) == 12


def test_a_refitted_detector_invalidates_only_the_responses_of_rerank(harness, write_rows):
    eval_set = harness.load_eval_set(write_rows("a.jsonl", build_question_rows(2)))
    harness.engine = add_random_detector(harness.engine)
    harness.run_methods(eval_set, ["rerank"])
    harness.run_methods(eval_set, ["rerank"])
    assert harness.forward_token_count == 0

    harness.engine.model.info.profile_tensors["detector_ranker"].neg_()
    harness.run_methods(eval_set, [])
    assert harness.forward_token_count == 0
    harness.run_methods(eval_set, ["rerank"])
    assert harness.forward_token_count > 0
