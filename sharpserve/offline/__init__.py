"""Inference without a server: `LLM` and the `batch` command, on the input and output code of the routes."""
