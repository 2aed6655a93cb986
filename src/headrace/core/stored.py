"""What we store carries a version, so that a release knows what it is looking at."""

from typing import TypeVar

import msgspec

from headrace.core.errors import ConfigError

StoredT = TypeVar("StoredT")


class _FormatVersion(msgspec.Struct):
    version: int


def require_version(found: int, known: int, what: str) -> None:
    if found != known:
        raise ConfigError(
            f"{what} has format version {found}, and this release reads {known}; upgrade Headrace"
        )


def load_json(data: bytes | None, model: type[StoredT], known: int, what: str) -> StoredT:
    """Reads a JSON object whose `version` must be `known`."""
    try:
        require_version(msgspec.json.decode(data or b"", type=_FormatVersion).version, known, what)
        return msgspec.json.decode(data or b"", type=model)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{what} was not written by Headrace: {error}") from None
