"""Speculative decoding with a draft model."""
