"""Finds, loads and sizes a transformers model, and selects its backend."""
