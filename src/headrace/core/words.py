"""Reads and writes of several bytes at any address, for kernels. Each compiles to one or two instructions.

Like an index, none is checked: the caller makes sure that the whole word or block lies inside the array.
"""

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 32


def load_word(data: NDArray[np.uint8], at: int) -> int:
    """Eight bytes, as a little-endian integer."""
    return int(data[at : at + 8].view("<i8")[0])


def store_word(out: NDArray[np.uint8], at: int, word: int) -> None:
    out[at : at + 8].view("<i8")[0] = word


def copy_block(data: NDArray[np.uint8], begin: int, out: NDArray[np.uint8], at: int) -> None:
    out[at : at + BLOCK_BYTES] = data[begin : begin + BLOCK_BYTES]
