"""HMAC-SHA256 (RFC 2104, FIPS 180-4) of each value of a column.

`hashlib` takes one value a call, and for a short value the calls cost far more than the hashing. The kernel
hashes `_LANES` values side by side, so that the compiler can use vector instructions.
"""

import binascii
import hashlib
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.core.kernels import Int64s, ReadOnlyBytes, kernel, subroutine

_Words = NDArray[np.uint32]
_LANES, _BLOCK_BYTES = 32, 64
#: Rows of the kernel's work area, each with a word for every lane: the message schedule, and the values that
#: `a` and `e` have in each round. The other six working variables are those of the three rounds before.
_A, _E, _ROWS = 64, 132, 200
_PRIMES = [number for number in range(2, 312) if all(number % other for other in range(2, number))]
_INITIAL, _ROUNDS = (
    (root(_PRIMES[:n]) % 1 * 2**32).astype(np.uint32) for root, n in ((np.sqrt, 8), (np.cbrt, 64))
)


class ColumnHmac:
    def __init__(self, secret: bytes) -> None:
        key = secret if len(secret) <= _BLOCK_BYTES else hashlib.sha256(secret).digest()
        padded = bytes(byte ^ pad for pad in (0x36, 0x5C) for byte in key.ljust(_BLOCK_BYTES, b"\0"))
        self._inner, self._outer = _states(_INITIAL, padded, np.arange(3) * _BLOCK_BYTES, last=False)

    def hexdigests(self, texts: Any) -> Any:
        """Takes Arrow's `large_binary`, and gives `large_string`. A null stays null."""
        count, (_, offsets, data) = len(texts), texts.buffers()
        bounds, steps = np.frombuffer(offsets, np.int64)[texts.offset :][: count + 1], np.arange(count + 1)
        inner = _states(self._inner, data or b"", bounds.copy()).astype(">u4")
        digits = binascii.hexlify(_states(self._outer, inner, steps * 32).astype(">u4").tobytes())
        valid = np.packbits(np.asarray(texts.is_valid()), bitorder="little")
        return pa.Array.from_buffers(
            pa.large_string(), count, [*map(pa.py_buffer, (valid, steps * 64, digits))]
        )


def _states(start: _Words, data: Any, bounds: Int64s, last: bool = True) -> _Words:
    """The state after each piece of `data`, which is a message's first block, or if `last` all the rest."""
    blocks = (np.diff(bounds) + 8 * last) // _BLOCK_BYTES + last
    states, work = np.tile(start, len(blocks)), np.empty(_ROWS * _LANES, np.uint32)
    order = np.argsort(-blocks, kind="stable")
    _compress(np.frombuffer(data, np.uint8), bounds, blocks, order, last, _ROUNDS, work, states)
    return states.reshape(-1, 8)


@kernel
def _compress(
    data: ReadOnlyBytes,
    bounds: Int64s,
    blocks: Int64s,
    order: Int64s,
    last: bool,
    rounds: _Words,
    work: _Words,
    states: _Words,
) -> None:
    """`order` has the longest pieces first, so the lanes that are still in use are always the first."""
    for first in range(0, len(order), _LANES):
        lanes = min(_LANES, len(order) - first)
        for block in range(blocks[order[first]]):
            while blocks[order[first + lanes - 1]] <= block:
                lanes -= 1
            for word in range(16 * _LANES):
                work[word] = 0
            for lane in range(lanes):
                piece = order[first + lane]
                begin = bounds[piece] + block * _BLOCK_BYTES
                left = bounds[piece + 1] - begin
                for at in range(min(left + 1, _BLOCK_BYTES)):
                    byte = data[np.uint64(begin + at)] if at < left else 0x80
                    work[_cell(at >> 2, lane)] |= np.int64(byte) << 24 - 8 * (at & 3)
                if last and block + 1 == blocks[piece]:
                    bits = 8 * (_BLOCK_BYTES + bounds[piece + 1] - bounds[piece])
                    work[_cell(14, lane)], work[_cell(15, lane)] = bits >> 32, bits
                for word in range(4):
                    work[_cell(_A + 3 - word, lane)] = states[np.uint64(8 * piece + word)]
                    work[_cell(_E + 3 - word, lane)] = states[np.uint64(8 * piece + 4 + word)]
            _run_rounds(rounds, work, lanes)
            for lane in range(lanes):
                for word in range(4):
                    at = 8 * order[first + lane] + word
                    states[np.uint64(at)] += work[_cell(_A + 67 - word, lane)]
                    states[np.uint64(at + 4)] += work[_cell(_E + 67 - word, lane)]


@subroutine
def _run_rounds(rounds: _Words, work: _Words, lanes: int) -> None:
    for t in range(16, 64):
        for lane in range(lanes):
            x, y = work[_cell(t - 15, lane)], work[_cell(t - 2, lane)]
            mixed = (_turn(x, 7) ^ _turn(x, 18) ^ x >> 3) + (_turn(y, 17) ^ _turn(y, 19) ^ y >> 10)
            work[_cell(t, lane)] = work[_cell(t - 16, lane)] + work[_cell(t - 7, lane)] + mixed
    for t in range(64):
        constant = rounds[t]
        for lane in range(lanes):
            a, b, c = (
                work[_cell(_A + t + 3, lane)],
                work[_cell(_A + t + 2, lane)],
                work[_cell(_A + t + 1, lane)],
            )
            e, f, g = (
                work[_cell(_E + t + 3, lane)],
                work[_cell(_E + t + 2, lane)],
                work[_cell(_E + t + 1, lane)],
            )
            one = (_turn(e, 6) ^ _turn(e, 11) ^ _turn(e, 25)) + (e & f ^ ~e & g) + constant
            one += work[_cell(_E + t, lane)] + work[_cell(t, lane)]
            two = (_turn(a, 2) ^ _turn(a, 13) ^ _turn(a, 22)) + (a & b ^ a & c ^ b & c)
            work[_cell(_E + t + 4, lane)] = work[_cell(_A + t, lane)] + one
            work[_cell(_A + t + 4, lane)] = one + two


@subroutine
def _cell(row: int, lane: int) -> np.uint64:
    return np.uint64(row * _LANES + lane)


@subroutine
def _turn(word: np.uint32, bits: int) -> np.uint32:
    """Rotates it to the right."""
    return np.uint32(word >> bits | word << 32 - bits)
