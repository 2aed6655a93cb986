"""Compiles kernels with Numba, and caches their machine code. Only `core.kernels` imports this, at first use.

The cache is beside the source, in `__pycache__`, or else in the user's cache folder. `NUMBA_CACHE_DIR` names
another. Numba's own `cache=True` cannot read a folder that it cannot write, as in a read-only container.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numba
import numpy as np
from numba.core import caching, config, types

log = logging.getLogger(__name__)
#: Without Numba's runtime, passing an array to a subroutine costs no reference counting.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Callable[..., Any]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    hints.pop("return")
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    dispatcher.compile(tuple(map(_numba_type, hints.values())))
    dispatcher.disable_compile()
    return dispatcher


def callee_type(function: Callable[..., Any]) -> Any:
    return numba.typeof(_callee(function))


@cache
def _callee(function: Callable[..., Any]) -> Any:
    """Its type refers to it only weakly."""
    return numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)(function)


def _numba_type(hint: Any) -> Any:
    hint, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
    if get_origin(hint) is tuple:
        return types.Tuple([_numba_type(each) for each in get_args(hint)])
    if get_origin(hint) is None:
        return numba.from_dtype(np.dtype(hint))
    [element] = get_args(get_args(hint)[-1])
    return types.Array(_numba_type(element), 1 + ("2d" in notes), "C", readonly="readonly" in notes)


class _ShippedLocator(caching.InTreeCacheLocator):
    """`__pycache__`, whether or not it can be written."""

    def ensure_cache_path(self) -> None:
        with suppress(OSError):
            super().ensure_cache_path()


class _ShippedIfPresentLocator(_ShippedLocator):
    @classmethod
    def from_function(cls, function: Any, file: str) -> Any:
        shipped = Path(file).parent.glob(f"__pycache__/{Path(file).stem}.{function.__qualname__}-*.nbi")
        return cls(function, file) if any(shipped) else None


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (
        caching.UserProvidedCacheLocator,
        caching.InTreeCacheLocator,
        _ShippedIfPresentLocator,
        caching.UserWideCacheLocator,
        _ShippedLocator,
    )

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        """Numba would take code without bounds checks from the cache when it is asked for code with them."""
        return f"{super().get_filename_base(fullname, abiflags)}{'-checked' if config.BOUNDSCHECK else ''}"


class _KernelCache(caching.FunctionCache):
    _impl_class = _KernelCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba notices only a change to the kernel's own file.
        self._cache_file._source_stamp = self._cache_file._source_stamp, _OPTIONS, *_compiled_in(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first loads the whole compiler, which only code that allocates would need."""
        if (found := self._load_overload(signature, context)) is None:
            _announce()
        return found

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError as error:
            log.warning(
                "Cannot cache a kernel (%s); set NUMBA_CACHE_DIR to a writable folder", error.strerror
            )


def _compiled_in(function: Callable[..., Any]) -> Iterator[Any]:
    """The constants that the function names, and the code of its subroutines."""
    for value in map(function.__globals__.get, function.__code__.co_names):
        if isinstance(value, int | float | np.number):
            yield value
        elif callee := getattr(value, "__wrapped__", None):
            yield from (inspect.getsource(callee), *_compiled_in(callee))


@cache
def _announce() -> None:
    log.warning("Compiling kernels for this machine, which takes some seconds. Later runs use the result")
