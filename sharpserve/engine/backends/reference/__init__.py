"""The reference backend: unmodified transformers modules over a paged KV cache."""
