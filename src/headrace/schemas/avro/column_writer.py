"""Subroutines with which `avro.walk` fills columns, in one buffer that `column_tree` lays out."""

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, copy_bytes, subroutine
from headrace.core.words import load_word, store_word

#: The members of a column: where its three buffers start in the output, how many bytes or items it has so
#: far and has room for, and how many offsets it has.
VALIDITY, VALUES, TEXT, USED, ROOM, OFFSETS = range(6)
#: The ROOM of NO_COLUMN is 1 until a column overflows; the walk then only measures. POOL counts the records
#: inside recursions.
NO_COLUMN, POOL = range(2)
#: Where a value goes: the output, the column and the row; and whether to write it, or only to measure it.
Cell = tuple[Bytes, Int64s, int, bool]


@subroutine
def claim(column: Int64s, size: int, filling: bool) -> bool:
    """Whether the columns are still being filled."""
    column[USED] += size
    return filling and bool(column[USED] <= column[ROOM])


@subroutine
def append_text(data: ReadOnlyBytes, begin: int, size: int, cell: Cell) -> bool:
    output, column, row, filling = cell
    if not claim(column, size, filling):
        return False
    copy_bytes(data, begin, size, output, column[TEXT] + column[USED] - size)
    store_word(output, column[VALUES] + 8 * row + 8, column[USED])
    return True


@subroutine
def close_offsets(columns: Table, output: Bytes) -> None:
    """A null row was never visited, so it is made to end where the row before it does."""
    for index in range(len(columns)):
        first, last = columns[index, VALUES], 0
        for at in range(first, first + 8 * columns[index, OFFSETS], 8):
            last = max(last, load_word(output, at))
            store_word(output, at, last)
