"""Compiles kernels with Numba. Only `core.kernels` imports this, at the first call of a kernel.

Numba caches machine code in `NUMBA_CACHE_DIR`, else in `__pycache__`, else in the user's cache folder.
"""

import fcntl
import inspect
import logging
import os
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numba
import numpy as np
from numba.core import caching, cgutils, event
from numba.extending import lower_builtin, overload, type_callable

from headrace.core.words import BLOCK_BYTES, copy_block, load_word, store_word

log = logging.getLogger(__name__)
#: `_nrt` is private. With that runtime, reference counting makes the Avro decoder seven times slower.
_OPTIONS: Any = {"error_model": "numpy", "_nrt": False}
_LOCK = threading.Lock()
#: Numba's means of generating code have no annotations.
_lower: Any = lower_builtin
_cgutils: Any = cgutils
_ARRAY, _INT, _VOID = numba.types.Array, numba.types.int64, numba.types.void


def compiled(function: Callable[..., Any], callees: list[tuple[Any, Any]], nogil: bool) -> Any:
    """Empties `callees`. Of several processes that need one kernel, one compiles it and the others wait."""
    hints = get_type_hints(function, include_extras=True)
    signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
    # The name is the cache's key. Numba's own notices neither bounds checks nor a change in another file,
    # and after a save that failed half way it takes the earlier code of that name for the new.
    options = {"nogil": nogil, **_OPTIONS}
    settings = os.environ.get("NUMBA_BOUNDSCHECK"), numba.__version__, options
    inputs = repr([settings, *_compiled_in(function)])
    function.__qualname__ = f"{function.__name__}_{zlib.crc32(inputs.encode()):08x}"
    with _LOCK, open(inspect.getfile(function)) as source, event.install_listener("numba:compile", _Notice()):
        with suppress(OSError):  # NFS locks only a file that is open for writing.
            fcntl.flock(source, fcntl.LOCK_EX)
        while callees:
            _declare(*callees.pop())
        try:
            with suppress(EOFError, pickle.UnpicklingError):
                return numba.njit(signature, cache=True, **options)(function)
            # A power cut can leave the cache's files empty.
            caching.FunctionCache(function).flush()  # type: ignore[no-untyped-call]
            return numba.njit(signature, cache=True, **options)(function)
        except (OSError, RuntimeError):
            _warn_once(
                "Compiled kernels cannot be saved; set NUMBA_CACHE_DIR to a folder that can be written"
            )
            return numba.njit(signature, **options)(function)


class ReadOnlyLocator(caching.InTreeCacheLocator):
    """The image names this in `NUMBA_CACHE_LOCATOR_CLASSES`: Numba's own skip a folder that is read-only."""

    def ensure_cache_path(self) -> None:
        pass


class _Notice(event.Listener):
    def on_start(self, event: Any) -> None:
        _warn_once("Compiling kernels, which takes some seconds. Later runs use the result")

    def on_end(self, event: Any) -> None:
        pass


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _declare(callee: Any, function: Any) -> None:
    overload(callee, jit_options=_OPTIONS | {"forceinline": True}, strict=False)(lambda *_: function)


def _numba_type(hint: Any) -> Any:
    hint, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
    if get_origin(hint) is tuple:
        return numba.types.Tuple(list(map(_numba_type, get_args(hint))))  # type: ignore[no-untyped-call]
    if get_origin(hint) is None:
        return numba.from_dtype(np.dtype(hint))
    [element] = get_args(get_args(hint)[-1])
    return numba.types.Array(_numba_type(element), 1 + ("2d" in notes), "C", readonly="readonly" in notes)


def _compiled_in(function: Callable[..., Any]) -> Iterator[Any]:
    """The code of the function and of its subroutines, and the constants that they name."""
    yield inspect.getsource(function)
    for value in map(function.__globals__.get, function.__code__.co_names):
        if isinstance(value, int | float | np.number):
            yield value
        elif inspect.isfunction(value):
            yield from _compiled_in(inspect.unwrap(value))
        elif inspect.ismodule(value) and value.__name__.startswith("headrace."):
            yield inspect.getsource(value)


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any, size: int) -> Any:
    """A pointer to `size` bytes. With bounds checks on, the first and the last of them are checked."""
    fields = context.make_array(kind)(context, builder, array)
    for index in (at, builder.add(at, at.type(size - 1))) if context.enable_boundscheck else ():
        _cgutils.do_boundscheck(context, builder, index, fields.nitems)
    return builder.bitcast(builder.gep(fields.data, [at]), at.type.as_pointer())


def _load_word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data, at = arguments
    return builder.load(_address(context, builder, signature.args[0], data, at, 8), align=1)


def _store_word(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    out, at, word = arguments
    builder.store(word, _address(context, builder, signature.args[0], out, at, 8), align=1)


def _copy_block(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    data, begin, out, at = arguments
    source = _address(context, builder, signature.args[0], data, begin, BLOCK_BYTES)
    target = _address(context, builder, signature.args[2], out, at, BLOCK_BYTES)
    _cgutils.raw_memmove(builder, target, source, at.type(BLOCK_BYTES), 1)


type_callable(load_word)(lambda _: lambda data, at: _INT(data, _INT))
type_callable(store_word)(lambda _: lambda out, at, word: _VOID(out, _INT, _INT))
type_callable(copy_block)(lambda _: lambda data, begin, out, at: _VOID(data, _INT, out, _INT))
_lower(load_word, _ARRAY, _INT)(_load_word)
_lower(store_word, _ARRAY, _INT, _INT)(_store_word)
_lower(copy_block, _ARRAY, _INT, _ARRAY, _INT)(_copy_block)
