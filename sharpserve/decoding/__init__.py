"""Decoding methods: batched functions from logits and hidden states to logits. Start with base.py."""

from sharpserve.decoding.base import LogitsContext, Method, MethodRequirements, ModelInfo
from sharpserve.decoding.registry import METHODS, register_method

__all__ = ["METHODS", "LogitsContext", "Method", "MethodRequirements", "ModelInfo", "register_method"]
