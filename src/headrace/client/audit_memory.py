"""What a reader of the audit topic keeps on its disk: the furthest head that it saw, and the book so far."""

import logging
from importlib.metadata import version
from pathlib import Path

import msgspec
from filelock import FileLock

from headrace.formats import load_json
from headrace.governance.book import Book
from headrace.governance.chain import Head
from headrace.settings import Environment

log = logging.getLogger(__name__)

VERSION = 1
#: Raise it when the same events come to give another book.
_BOOK_VERSION = 2


class Snapshot(msgspec.Struct):
    topic_id: str
    start: int
    offset: int
    book: Book


class _Seen(msgspec.Struct):
    version: int
    head: Head


class Memory:
    def __init__(self, env: Environment) -> None:
        self._folder = env.cache and env.cache / "audit" / f"{env.prefix}{env.name}"
        self.file = self._folder and self._folder / "head.json"
        # A book is only a cache, and is of use under the same pin and release alone.
        self._book = f"book.{_BOOK_VERSION}.{version('headrace')}.{env.pin or 'unpinned'}"
        self._head, self._warned = Head(), False

    def head(self) -> Head:
        if self.file and self.file.exists():
            kept = load_json(self.file.read_bytes(), _Seen, VERSION, str(self.file)).head
            return kept if kept.count > self._head.count else self._head
        return self._head

    def snapshot(self) -> Snapshot | None:
        try:
            data = (self._folder / self._book).read_bytes() if self._folder else b""
            return msgspec.json.decode(data, type=Snapshot)
        except (OSError, ValueError, RecursionError):
            return None

    def keep(self, read: Snapshot) -> None:
        """Only a governed log is held to its head. Any other may be deleted and made again."""
        if read.book.governed:
            self._head = read.book.head
        if not (self._folder and self.file):
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                _replace(self.file, msgspec.json.encode(_Seen(VERSION, self.head())))
                _replace(self._folder / self._book, msgspec.json.encode(read))
        except (OSError, RecursionError) as error:
            if not self._warned:
                log.warning("the audit's head will be forgotten when this process ends: %s", error)
            self._warned = True


def _replace(file: Path, data: bytes) -> None:
    (new := file.with_name("new")).write_bytes(data)
    new.replace(file)
