"""A grounding detector with random weights, and its projections by the reference implementation."""

import torch

from sharpserve.confidence.grounding.features import NUM_PROBES, NUM_SPAN_FEATURES
from sharpserve.confidence.grounding.weights import DomainLimits, GroundingWeights
from tests.support.reference import ReferenceModel


def build_grounding_tensors(num_layers, hidden_size):
    generator = torch.Generator().manual_seed(num_layers)
    return GroundingWeights(
        probes=torch.randn(2, NUM_PROBES, hidden_size, generator=generator),
        span_classifier=0.3 * torch.randn(NUM_SPAN_FEATURES + 1, generator=generator),
        answer_calibrator=torch.zeros(2),
        thresholds=torch.tensor([0.5, 0.5]),
        common_stems=torch.tensor([0]),
        domain_limits=torch.tensor(DomainLimits(1e9, 0.0, allows_prose=True, allows_json=False)),
    ).to_profile_tensors()


def compute_expected_projections(engine, prompt, output_ids):
    """[output tokens, PROJECTION_SIZE], from one forward pass of the transformers model."""
    tensors = engine.model.info.profile_tensors
    states = ReferenceModel(engine.model.name, tensors).compute_hidden_states(prompt + output_ids)
    layers = [states[layer][len(prompt) :] for layer in engine.model.grounding_detector.layers]
    pairs = zip(2 * layers, tensors["grounding_probes"].flatten(0, 1), strict=True)
    return torch.stack([layer @ probe / layer.norm(dim=1) for layer, probe in pairs], 1)


def assert_projections_match_reference(engine, output):
    first_projection, *projections = (token.previous_projection for token in output.tokens)
    assert first_projection is None
    expected = compute_expected_projections(engine, output.request.prompt, output.token_ids[:-1])
    torch.testing.assert_close(torch.tensor(projections), expected, atol=1e-3, rtol=0)
