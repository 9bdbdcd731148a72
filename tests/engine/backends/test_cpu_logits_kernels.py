"""The CPU kernels for rescoring and sampling, against the torch code that they replace."""

import pytest
import torch

from sharpserve.decoding.ops.candidates import Penalties, rescore_candidates
from sharpserve.engine.backends.cpu.kernels import are_kernels_available
from sharpserve.engine.sampling.reference import compute_softmax
from tests.support.sampling import assert_nan_row_is_isolated

if not are_kernels_available():
    pytest.skip("The CPU kernels don't support this processor.", allow_module_level=True)

from sharpserve.engine.backends.cpu.kernels import logits as kernels
from sharpserve.engine.backends.cpu.lm_head import sample_tokens

pytestmark = pytest.mark.slow  # The first import compiles the kernels.


@pytest.fixture(params=[5, 512, 2100])
def logits(request):
    """Padded rows from flat to peaked, in which a grammar has masked every third token."""
    torch.manual_seed(0)
    rows = torch.randn(7, request.param + 3) * torch.logspace(-1, 1.5, 7)[:, None]
    rows[:, ::3] = -torch.inf
    return rows[:, : request.param]


@pytest.mark.parametrize("relative_top", [1e-9, 0.1, 1])
def test_rescoring_matches_torch(logits, relative_top):
    dense, vectors, original = torch.randn(logits.shape), list(torch.rand(logits.shape)), logits.clone()
    for penalties in Penalties(), Penalties(dense), Penalties(None, vectors, 9), Penalties(dense, vectors, 1):
        actual = kernels.rescore_candidates(logits, relative_top, penalties)
        expected = rescore_candidates(logits, relative_top, penalties)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert torch.equal(logits, original)


def test_rescoring_keeps_a_nan_in_its_row(logits):
    penalties = Penalties(torch.randn(logits.shape))
    logits[2, 1] = torch.nan
    actual = kernels.rescore_candidates(logits, 0.1, penalties)
    assert actual.isnan().any(1).nonzero().tolist() == [[2]]


def test_rescoring_rejects_vectors_of_the_wrong_shape(logits):
    for vectors in list(logits[:, 1:]), list(logits[1:]):
        with pytest.raises(ValueError, match="must be 7 vectors"):
            kernels.rescore_candidates(logits, 0.1, Penalties(None, vectors, 1))


@pytest.mark.parametrize("temperature", [1e-4, 0.7, 1, 2])
def test_softmax_matches_torch(logits, temperature):
    for row in logits:
        expected = compute_softmax(row.double(), temperature).float()
        torch.testing.assert_close(kernels.compute_softmax(row, temperature), expected, atol=1e-20, rtol=1e-4)


@pytest.mark.parametrize("params", [{"top_p": 0.9}, {"top_k": 3, "min_p": 0.1}], ids=str)
def test_sampling_isolates_a_nan_row(params):
    assert_nan_row_is_isolated(sample_tokens, "cpu", params)
