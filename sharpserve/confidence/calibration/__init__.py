"""Fits and measures the detector. Requires the `eval` extra."""
