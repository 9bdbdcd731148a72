"""Logits processors, which run before the method, and sampling, which runs after it."""
