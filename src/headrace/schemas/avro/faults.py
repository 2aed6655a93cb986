"""What the kernel in `avro.walk` can find wrong with a record, and the words for it."""

from headrace.schemas.model.types import MAX_DEPTH, FieldError, Type, out_of_range

#: Why the walk of a record ended early. Each takes the place of a position.
(
    SHORT,
    OVER_32_BITS,
    OVER_64_BITS,
    NEGATIVE_LENGTH,
    NO_SUCH_BRANCH,
    NO_SUCH_VALUE,
    OUT_OF_RANGE,
    NOT_UTF8,
    NOT_UUID,
    EMPTY_DECIMAL,
    TOO_DEEP,
    TOO_MANY_ITEMS,
    TOO_MANY_EMPTY_FIELDS,
    WRONG_BLOCK_SIZE,
    TRAILING_BYTES,
    UNRESOLVED,
    NO_ROOM,
) = range(-17, 0)
_MESSAGES = {
    SHORT: "runs past the end of the record",
    OVER_32_BITS: "holds a number of more than 32 bits",
    OVER_64_BITS: "holds a number of more than 64 bits",
    NEGATIVE_LENGTH: "has a negative length",
    NO_SUCH_BRANCH: "names a branch that its union does not have",
    NO_SUCH_VALUE: "is not a value of {node}",
    NOT_UTF8: "is not UTF-8 text",
    NOT_UUID: "is not a UUID of 8-4-4-4-12 hexadecimal digits",
    EMPTY_DECIMAL: "is a decimal of no bytes",
    TOO_DEEP: f"is nested more than {MAX_DEPTH} levels deep",
    TOO_MANY_ITEMS: "claims more items than the record can hold",
    TOO_MANY_EMPTY_FIELDS: "claims more empty fields than the record can hold",
    WRONG_BLOCK_SIZE: "has a block that is not of its stated size",
    TRAILING_BYTES: "is followed by {left} more bytes",
}


def error(fault: int, node: Type, left: int) -> FieldError:
    """`left` bytes follow the record. UNRESOLVED and NO_ROOM have no error, as the bytes may be valid."""
    if fault == OUT_OF_RANGE:
        return out_of_range(node)
    return FieldError(node.path, _MESSAGES[fault].format(node=node, left=left))
