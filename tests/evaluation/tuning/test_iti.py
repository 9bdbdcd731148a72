from types import SimpleNamespace

import pytest
import torch

from sharpserve.decoding.methods.iti import PROBE_ACCURACY_KEY, TRUTH_SHIFTS_KEY
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.loader import load_observable_backend
from sharpserve.engine.startup import Profile, build_engine
from sharpserve.evaluation.tasks.templates import Prompt
from sharpserve.evaluation.tuning.iti import fit_iti, fit_probes, record_head_outputs
from tests.support.engines import add_random_head_scores, build_random_prompt, run_request
from tests.support.exactness import ReferenceChecker
from tests.support.hybrid_models import save_hybrid_model
from tests.support.reference import ReferenceModel
from tests.support.tiny_models import save_tiny_model


@pytest.mark.slow
def test_recorded_heads_are_the_input_of_the_hf_output_projection(tiny_config, tiny_engine):
    common_prefix = build_random_prompt(40)
    prompts = [
        Prompt(
            common_prefix + build_random_prompt(length, length),
            choices=(build_random_prompt(1, 1), build_random_prompt(35, 2)),
        )
        for length in (24, 5, 5, 30)
    ]
    recorded = record_head_outputs(load_observable_backend(Checkpoint(tiny_config), tiny_config), prompts)

    reference, expected = ReferenceModel(tiny_config.model, tiny_engine.model.info.profile_tensors), []
    all_heads = [(layer, head) for layer in range(4) for head in range(4)]
    with reference.hook_heads(all_heads, lambda layer, head, output: expected.append(output[-1].clone())):
        for prompt in prompts:
            for choice in prompt.choices:
                reference.compute_hidden_states(prompt.tokens + choice)
    torch.testing.assert_close(recorded, torch.stack(expected).view_as(recorded), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_iti_is_fitted_and_applied_where_head_sizes_differ_by_layer(tiny_config, tmp_path):
    config = tiny_config.model_copy(update={"model": save_tiny_model("gemma4_text", tmp_path)})
    prompts = [Prompt([*build_random_prompt(40), token], choices=([5], [6, 7])) for token in range(1, 6)]
    questions = [SimpleNamespace(choices="ab", answers="a", fingerprint=index) for index in range(5)]
    backend = load_observable_backend(checkpoint := Checkpoint(config), config)
    tensors = fit_iti(backend, SimpleNamespace(questions=questions, prompts=prompts))
    assert tensors[TRUTH_SHIFTS_KEY][:, :, 16:].flatten(1).any(1).tolist() == [False, True, False, True]

    engine = add_random_head_scores(build_engine(config, Profile("", checkpoint.fingerprint, tensors)))
    settings = {"method": "iti", "alpha": 0.5, "top_heads": 16}
    output = run_request(engine, prompts[0].tokens, settings, logprobs=3, max_tokens=2)
    ReferenceChecker(engine).check_output(output, settings)


@pytest.mark.slow
def test_only_the_attention_layers_of_a_hybrid_model_are_fitted(tiny_config, tiny_engine, tmp_path):
    config = tiny_config.model_copy(update={"model": save_hybrid_model("lfm2", tmp_path)})
    backend = load_observable_backend(Checkpoint(config), config)
    prompts = [Prompt([*build_random_prompt(40), token], choices=([5], [6, 7])) for token in range(1, 6)]
    questions = [SimpleNamespace(choices="ab", answers="a", fingerprint=index) for index in range(5)]
    tensors = fit_iti(backend, SimpleNamespace(questions=questions, prompts=prompts))
    assert (tensors[PROBE_ACCURACY_KEY] >= 0).any(1).tolist() == [False, True, False, True]
    assert tensors[TRUTH_SHIFTS_KEY].flatten(1).any(1).tolist() == [False, True, False, True]

    reference, expected = ReferenceModel(config.model, tiny_engine.model.info.profile_tensors), []
    with reference.hook_heads([(3, 0)], lambda layer, head, output: expected.append(output[-1].clone())):
        reference.compute_hidden_states(prompts[-1].tokens + prompts[-1].choices[-1])
    torch.testing.assert_close(
        record_head_outputs(backend, prompts)[-1, 1, 0], expected[0], atol=1e-4, rtol=0
    )


def test_the_probes_find_an_injected_direction():
    outputs = torch.randn(600, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    is_true = torch.arange(600) % 2 == 0
    outputs[is_true, 1, 2, 5] += 4
    outputs[:, 0, 0] = 0  # A dead head.
    tensors = fit_probes(outputs, is_true, [n // 4 for n in range(600)])
    accuracy, shifts = tensors[PROBE_ACCURACY_KEY].flatten(), tensors[TRUTH_SHIFTS_KEY]
    assert accuracy[-1] > 0.95
    assert accuracy[:-1].max() < 0.62
    # Half at 0 and half at 4, with unit noise: a standard deviation of sqrt(2^2 + 1).
    torch.testing.assert_close(shifts[1, 2], 5**0.5 * torch.eye(8)[5], atol=0.15, rtol=0)
    assert not shifts[0, 0].any()
