"""Scores an output from its hidden states. It takes tensors and text, and does not depend on requests."""
