"""State that is reused across requests: KV pages, the prefix index and entropy sums."""
