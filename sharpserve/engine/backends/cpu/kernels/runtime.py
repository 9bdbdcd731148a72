"""Compiles kernels and runs them on torch's own OpenMP threads, so that no second pool competes with it.

A kernel takes one record of sizes and addresses. Every thread runs the whole kernel, iterates over its
`get_thread_range` of each loop, and waits at a `barrier` before it reads other threads' results.
The long loops use `claim_range` instead, so that a slow core doesn't delay the others.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
import torch
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from sharpserve.engine.backends.cpu.kernels.disk_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any  # One element of a structured array. Compiled code reads its fields as attributes.
Array = np.ndarray[Any, Any]

CACHE_LINE = 64
_MAX_CLAIM_SOURCES = 8  # A thread claims work from its own range and from those of the next threads.
_OPTIONS = {"error_model": "numpy"}  # No check for division by zero.
_machine_code: list[Any] = []  # Keeps the compiled functions from being garbage-collected.

_openmp = ctypes.CDLL(torch._C.__file__)
_openmp.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]


def _import_from_openmp(name: str, return_type: Any) -> Callable[[], int]:
    llvm.add_symbol(name, ctypes.cast(getattr(_openmp, name), ctypes.c_void_p).value)
    return cast(Callable[[], int], types.ExternalFunction(name, return_type()))


barrier = _import_from_openmp("GOMP_barrier", types.void)
get_thread_index = _import_from_openmp("omp_get_thread_num", types.int32)
get_thread_count = _import_from_openmp("omp_get_num_threads", types.int32)


def compile_function(function: Function) -> Function:
    """Decorates a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates `emit(builder, *arguments)`, which generates the LLVM IR of a function that kernels call."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = [builder.extract_value(arguments[0], i) for i in range(len(signature.args[0]))]
            value = emit(builder, *operands)
            return context.get_dummy_value() if value is None else value

        def declare(typing_context: Any, *arguments: Any) -> Any:
            return return_type(types.StarArgTuple.from_types(arguments)), generate

        return cast(Callable[..., Any], intrinsic(declare))

    return define


@define_intrinsic(types.voidptr)
def to_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, numba.core.cgutils.voidptr_t)


@compile_function
def view_array(address: int, shape: Any, dtype: Any) -> Any:
    return numba.carray(to_pointer(address), shape, dtype)


@compile_function
def _get_partition(count: int, index: int) -> range:
    thread_count = get_thread_count()
    return range(count * index // thread_count, count * (index + 1) // thread_count)


@compile_function
def get_thread_range(count: int) -> range:
    """This thread's part of range(count)."""
    return _get_partition(count, get_thread_index())


@define_intrinsic(types.int64)
def _fetch_and_add(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, value.type.as_pointer()), value, "monotonic")


@compile_function
def reset_claims(counters: int) -> None:
    """`counters` has a cache line for each thread. Barriers must separate this from `claim_range`."""
    view_array(counters + get_thread_index() * CACHE_LINE, 1, np.int64)[0] = 0


@compile_function
def claim_range(counters: int, count: int, min_size: int) -> range:
    """Work stealing: the next unclaimed part of range(count), or an empty range once this thread is done.

    A thread first claims its own `get_thread_range`, in order and in parts of decreasing size.
    """
    thread_count = get_thread_count()
    for distance in range(min(thread_count, _MAX_CLAIM_SOURCES)):
        owner = (get_thread_index() + distance) % thread_count
        partition, counter = _get_partition(count, owner), counters + owner * CACHE_LINE
        size = max(min_size, (len(partition) - _fetch_and_add(counter, np.int64(0))) // 3)
        start = partition.start + _fetch_and_add(counter, size)
        if start < partition.stop:
            return range(start, min(start + size, partition.stop))
    return range(count, count)


def _compile_cached(function: Callable[..., None], signature: str) -> int:
    """Returns the address of the machine code, which is cached on disk."""
    # The steps of `numba.cfunc`, which has no parameter for the cache's class.
    callback: Any = CFunc(function, numba.core.sigutils.normalize_signature(signature), {}, dict(_OPTIONS))
    callback._cache = KernelCache(function)
    callback.compile()
    _machine_code.append(callback)
    return int(callback.address)


def compile_shared_function(signature: str) -> Callable[[Function], Function]:
    """Like `compile_function`, but callers link to one copy, which saves compiling it for each."""

    def define(function: Function) -> Function:
        name = f"sharpserve_{function.__name__}"
        llvm.add_symbol(name, _compile_cached(function, signature))
        arguments, return_type = numba.core.sigutils.normalize_signature(signature)
        return cast(Function, types.ExternalFunction(name, return_type(*arguments)))

    return define


class Kernel:
    """Decorates a function whose only parameter is the address of its argument record."""

    def __init__(self, function: Callable[[int], None]) -> None:
        self._address = _compile_cached(function, "void(int64)")

    def __call__(self, record_address: int, num_threads: int) -> None:
        _openmp.GOMP_parallel(self._address, record_address, num_threads, 0)


def define_record(integer_fields: str, **other_fields: Any) -> np.dtype[Any]:
    """A record of 64-bit integers (sizes and addresses), named in one string, and of other fields."""
    fields = dict.fromkeys(integer_fields.split(), np.int64) | other_fields
    return np.dtype(list(fields.items()), align=True)


def set_fields(record: Array, **fields: Any) -> None:
    """A tensor is stored as its address, so the caller must keep it alive. None is stored as 0."""
    for name, value in fields.items():
        record[name] = value.data_ptr() if isinstance(value, torch.Tensor) else 0 if value is None else value
