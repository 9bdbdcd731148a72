"""Tensor functions that several methods share."""
