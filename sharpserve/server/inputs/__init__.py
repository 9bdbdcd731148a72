"""Converts request bodies to engine requests. It imports no HTTP code, since `LLM` uses it too."""
