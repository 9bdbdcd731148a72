"""Fits and measures the grounding detector on labelled answers."""
