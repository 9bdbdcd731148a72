"""Implementations of the forward pass, behind one protocol."""
