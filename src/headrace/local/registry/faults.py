"""The registry's errors, under Confluent's codes."""

from enum import IntEnum


class Code(IntEnum):
    BAD_REQUEST = 400
    UNAUTHORIZED = 401
    INCOMPATIBLE = 409
    NO_SUBJECT = 40401
    NO_VERSION = 40402
    NO_SCHEMA = 40403
    SUBJECT_DELETED = 40404
    SUBJECT_NOT_DELETED = 40405
    VERSION_DELETED = 40406
    VERSION_NOT_DELETED = 40407
    NO_LEVEL = 40408
    INVALID_SCHEMA = 42201
    INVALID_VERSION = 42202
    INVALID_LEVEL = 42203
    REFERENCED = 42206
    INVALID_SUBJECT = 42208
    STORE = 50001


class Fault(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def status(self) -> int:
        """The HTTP status is the code's first three digits."""
        return int(str(self.code.value)[:3])
