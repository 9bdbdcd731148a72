"""Benchmarks of grounding. docs/evaluation.md describes them, and grounding.mk runs them."""
