"""Removes repeated work from Triton's interpreter, which would otherwise take most of the tests' time."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter

_block_attributes, _tensor_attributes = {}, {}


@cache
def _patch_language_once(kernel, patch_language=interpreter._patch_lang):
    patch_language(kernel)
    tl.tensor.__index__ = lambda value: value.handle.data.item()  # Triton's own fails in numpy 2.4.
    builder = interpreter.interpreter_builder
    # The interpreter computes overflow checks and discards their results.
    builder.options = replace(builder.options, sanitize_overflow=False)
    return SimpleNamespace(restore=lambda: None)


def _init_block_type(self, element_type, shape, init=tl.block_type.__init__):
    key = (element_type.name, *[getattr(size, "value", size) for size in shape])
    if key not in _block_attributes:
        init(self, element_type, shape)
        _block_attributes[key] = vars(self).copy()
    vars(self).update(_block_attributes[key])


def _init_tensor(self, handle, type, init=tl.tensor.__init__):
    if type.name not in _tensor_attributes:
        init(self, None, type)
        _tensor_attributes[type.name] = vars(self).copy()
    vars(self).update(_tensor_attributes[type.name], handle=handle)


def _get_numpy_dtype(value_type, convert=cache(interpreter._get_np_dtype)):  # noqa: B008
    scalar_type = value_type.scalar
    return convert(tl.uint64 if scalar_type.is_ptr() else scalar_type)


@contextmanager
def speed_up_interpreter():
    with (
        patch.multiple(interpreter, _patch_lang=_patch_language_once, _get_np_dtype=_get_numpy_dtype),
        patch.object(tl.block_type, "__init__", _init_block_type),
        patch.object(tl.tensor, "__init__", _init_tensor),
    ):
        yield
