"""Loads quantized checkpoints by dequantizing their weights. Activations and the KV cache stay unquantized.

An unsupported config or an inconsistent tensor raises a ValueError that names it.
"""
