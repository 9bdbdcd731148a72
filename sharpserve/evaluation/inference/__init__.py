"""Runs methods on evaluation sets, and caches the responses."""
