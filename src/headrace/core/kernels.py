"""Kernels: loops over NumPy arrays that Numba compiles to machine code. Numba is loaded at the first call.

    @kernel
    def total(data: ReadOnlyBytes, sums: Int64s) -> None: ...

A kernel's annotations are its one signature: `int`, `float`, `bool`, a NumPy scalar type, a contiguous
`NDArray` of one dimension, a `Table`, or a tuple of these. It runs without the GIL. It allocates nothing, so
the caller passes every output. Numba checks no index: a kernel must check each one that comes from a record.
"""

import importlib
import re
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from headrace.core.words import BLOCK_BYTES, copy_block

Bytes = NDArray[np.uint8]
#: Also takes a writable array.
ReadOnlyBytes = Annotated[NDArray[np.uint8], "readonly"]
Int64s = NDArray[np.int64]
Table = Annotated[NDArray[np.int64], "2d"]
#: One buffer, as bytes and as integers of 32 and 64 bits.
Views = tuple[Bytes, NDArray[np.int32], Int64s]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PACKAGE = Path(__file__).parents[1]
_COMPILED = re.compile(rb"\n@(\w*kernel|subroutine)\n")
#: What loads each kernel.
_LOADERS: list[Callable[[], Any]] = []
#: What a kernel may call, each with the function to compile for it, until Numba has been told.
_CALLEES: list[tuple[Any, Any]] = []


def kernel(function: _Function, nogil: bool = True) -> _Function:
    """The first call blocks while its machine code is read from the cache, or for seconds to compile it."""

    @cache
    def load() -> Any:
        from headrace.core.kernel_compiler import compiled

        return compiled(function, _CALLEES, nogil)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return load()(*arguments)

    _LOADERS.append(load)
    _CALLEES.append((call, function))
    return cast(_Function, call)


def brief_kernel(function: _Function) -> _Function:
    """One that may be called for each record. It keeps the GIL, which can take 5 ms to get back."""
    return kernel(function, nogil=False)


def subroutine(function: _Function) -> _Function:
    """A function that kernels call. It is compiled into each of them, for the types that they pass."""
    _CALLEES.append((function, function))
    return function


@subroutine
def copy_bytes(data: ReadOnlyBytes, begin: int, size: int, out: Bytes, at: int) -> int:
    """Returns where the copy ends. It copies whole blocks, so both arrays need BLOCK_BYTES to spare."""
    done = 0
    while True:
        copy_block(data, begin + done, out, at + done)
        done += BLOCK_BYTES
        if done >= size:
            return at + size


def views(buffer: Bytes) -> Views:
    return buffer, buffer.view(np.int32), buffer.view(np.int64)


def kernel_modules() -> list[str]:
    """Those that hold a kernel or a subroutine."""
    files = (file for file in sorted(_PACKAGE.rglob("*.py")) if _COMPILED.search(file.read_bytes()))
    return [".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts) for file in files]


def compile_all() -> None:
    """Loads every kernel, and so compiles and caches those that are not cached yet."""
    for name in kernel_modules():
        importlib.import_module(name)
    for load in _LOADERS:
        load()
