"""Triton kernels. Each is tested against the torch code that it replaces."""
