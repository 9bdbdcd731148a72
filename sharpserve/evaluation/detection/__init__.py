"""Measures the confidence detector against baselines."""
