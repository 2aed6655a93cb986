import pytest

from headrace.core.errors import ConfigError
from headrace.core.stored import StoredJson


class First(StoredJson, frozen=True, kw_only=True):
    name: str


class Second(StoredJson, frozen=True, kw_only=True):
    version: int = 2
    names: list[str]


def test_a_record_is_stored_with_its_version():
    assert First(name="a").dump() == b'{"version":1,"name":"a"}'
    assert Second.load(Second(names=["a"]).dump(), "it") == Second(names=["a"])


def test_another_version_is_refused_before_its_fields_are_read():
    with pytest.raises(ConfigError, match="it has format version 2, and this release reads 1"):
        First.load(Second(names=[]).dump(), "it")


@pytest.mark.parametrize("data", [None, b"\xff", b"[]", b'{"name":"a"}', b'{"version":1}'])
def test_foreign_bytes_are_refused(data):
    with pytest.raises(ConfigError, match="it was not written by Headrace"):
        First.load(data, "it")
