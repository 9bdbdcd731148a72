import random
from collections import defaultdict

import numpy as np
import pytest
import torch

from sharpserve.engine.sampling.reference import sample_tokens
from sharpserve.engine.sampling.token_adjustments import Adjustment, AdjustmentTable
from tests.support.engines import build_random_prompt, run_request, run_until_idle, submit_request
from tests.support.sampling import SAMPLING_CASES, assert_matches_transformers, assert_nan_row_is_isolated


@pytest.mark.slow
@pytest.mark.parametrize("params", SAMPLING_CASES, ids=str)
def test_samples_follow_the_distribution_of_transformers_warpers(params):
    logits = torch.randn(300, generator=torch.Generator().manual_seed(1)) * 3
    logits[0] = -torch.inf
    assert_matches_transformers(sample_tokens, logits, params, 3000)


@pytest.mark.parametrize("top_p", [1, 0.8])
def test_similar_distributions_with_one_seed_usually_give_the_same_token(top_p):
    logits, perturbation = torch.randn(2, 200, 2000, generator=torch.Generator().manual_seed(0))
    parameters, samples = np.array([[1, top_p, 0, 0]] * 200), []
    for rows in (2 * logits, 2 * logits + 0.2 * perturbation):
        generator, expected_generator = random.Random(0), random.Random(0)
        samples.append(sample_tokens(rows, rows.argmax(1), parameters, [generator] * 200))
        expected_generator.getrandbits(64 * 200)
        assert generator.getstate() == expected_generator.getstate()  # One draw for each token.
    assert (samples[0] == samples[1]).float().mean() > 0.7


@pytest.mark.parametrize("method", ["plain", "activation", "ndad"])
def test_a_seeded_output_does_not_depend_on_other_requests(engine, method):
    prompt, sampling = build_random_prompt(9), {"temperature": 1, "seed": 5, "max_tokens": 12}
    expected = run_request(engine, prompt, method, **sampling).token_ids
    submit_request(engine, prompt, method, temperature=1)
    output = run_request(engine, prompt, method, request={"n": 2}, **sampling)
    assert expected == output.get_choice(0).token_ids != output.get_choice(1).token_ids


@pytest.mark.parametrize("params", [{}, {"top_k": 5}, {"top_p": 0.5}], ids=str)
def test_a_row_of_nans_affects_no_other(params):
    assert_nan_row_is_isolated(sample_tokens, "cpu", params)


def test_a_request_whose_logits_are_not_finite_fails_alone(engine):
    failing = submit_request(engine, [5], logit_bias={7: torch.nan})
    other = submit_request(engine, [5])
    run_until_idle(engine)
    assert (failing.finished.reason, other.finished.reason) == ("error", "length")


def test_min_tokens_masks_eos(engine):
    [eos] = engine.model.eos_token_ids
    output = run_request(engine, [5], logit_bias={eos: 100}, min_tokens=3, ignore_eos=False)
    assert (len(output.token_ids), output.token_ids[-1], output.finished.reason) == (4, eos, "stop")
    assert output.tokens[-1].is_stop_token


def test_an_output_ends_at_max_model_len(engine):
    output = run_request(engine, build_random_prompt(engine.model.max_model_len - 3), max_tokens=None)
    assert (len(output.token_ids), output.finished.reason) == (3, "length")


@pytest.mark.parametrize("penalty", [1e-45, 1e45])
def test_an_extreme_repetition_penalty_stays_finite(engine, penalty):
    output = run_request(
        engine, build_random_prompt(50), "activation", repetition_penalty=penalty, temperature=1, logprobs=2
    )
    assert output.finished.reason == "length"
    assert all(-9999 <= token.logprobs.logprob <= 0 for token in output.tokens)


@pytest.mark.parametrize("seed", range(5))
def test_the_adjustment_table_is_correct_when_slots_are_reused(seed):
    generator, table = random.Random(seed), AdjustmentTable(torch.device("cpu"))
    expected_entries = defaultdict(dict)
    for _ in range(200):
        slot = generator.randrange(1000, 1006)
        if generator.random() < 0.2:
            table.clear_slot(slot)
            expected_entries.pop(slot, None)
            continue
        adjustment = Adjustment(generator.randrange(20), generator.random(), 2.0, generator.random())
        table.set_entry(slot, adjustment)
        expected_entries[slot][adjustment.token] = adjustment
        slots, logits, expected = generator.sample(range(1000, 1006), 3), torch.ones(3, 20), torch.ones(3, 20)
        table.adjust_logits(logits, list(enumerate(slots)))
        for row, slot in enumerate(slots):
            for token, bias, divisor, penalty in expected_entries[slot].values():
                expected[row, token] = (1 + bias) / divisor - penalty
        torch.testing.assert_close(logits, expected)
        assert len(table._table) <= 8
