"""Kernels: loops over NumPy arrays that Numba compiles to machine code. Numba is loaded at the first call.

    @kernel
    def total(data: ReadOnlyBytes, sums: Int64s) -> None: ...

A kernel's annotations are its one signature: `int`, `float`, `bool`, a NumPy scalar type, a contiguous
`NDArray` of one dimension, a `Table`, or a tuple of these. It runs without the GIL. It allocates nothing, so
the caller passes every output. Numba checks no index: a kernel must check each one that comes from a record.
"""

import importlib
from collections.abc import Callable
from functools import cached_property, update_wrapper
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
#: Also takes a writable array.
ReadOnlyBytes = Annotated[NDArray[np.uint8], "readonly"]
Int64s = NDArray[np.int64]
UInt64s = NDArray[np.uint64]
Table = Annotated[NDArray[np.int64], "2d"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PACKAGE = Path(__file__).parents[1]
_KERNELS: list["Kernel"] = []


def kernel(function: _Function) -> _Function:
    """The first call blocks while its machine code is read from the cache, or for seconds to compile it."""
    _KERNELS.append(Kernel(function))
    return cast(_Function, _KERNELS[-1])


def subroutine(function: _Function) -> _Function:
    """A function that kernels call. It is compiled into each of them, for the types that they pass."""
    return cast(_Function, Kernel(function))


def compile_all() -> None:
    """Loads every kernel, and so compiles and caches those that are not cached yet."""
    for file in sorted(_PACKAGE.rglob("*.py")):
        if b"\n@kernel\n" in file.read_bytes():
            importlib.import_module(".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts))
    for each in _KERNELS:
        _ = each.compiled


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    @cached_property
    def compiled(self) -> Any:
        from headrace.core.kernel_compiler import compiled

        return compiled(self.function)

    @cached_property
    def _numba_type_(self) -> Any:
        """Numba asks for this when a kernel calls this one."""
        from headrace.core.kernel_compiler import callee_type

        return callee_type(self.function)
