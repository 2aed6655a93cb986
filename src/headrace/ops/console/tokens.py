"""A console's two tokens, and the note from which `headrace console` tells them to the workspace's owner."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Literal, Self

import msgspec

from headrace.errors import ConfigError
from headrace.formats import load_json

VERSION = 1
Role = Literal["viewer", "operator"]


class Tokens(msgspec.Struct, frozen=True):
    viewer: str
    operator: str

    @classmethod
    def issue(cls) -> Self:
        """New ones, unless variables fix them."""
        tokens = cls(_token("HEADRACE_VIEWER_TOKEN"), _token("HEADRACE_OPERATOR_TOKEN"))
        if tokens.viewer == tokens.operator:
            raise ConfigError("HEADRACE_VIEWER_TOKEN and HEADRACE_OPERATOR_TOKEN must differ")
        return tokens

    def role_of(self, token: str) -> Role | None:
        if secrets.compare_digest(token.encode(), self.operator.encode()):
            return "operator"
        return "viewer" if secrets.compare_digest(token.encode(), self.viewer.encode()) else None

    def __repr__(self) -> str:
        return "Tokens(...)"


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip() or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[A-Za-z0-9_-]{20,200}", token):
        raise ConfigError(
            f"{variable} takes 20 to 200 letters, digits, `_` and `-`; try `openssl rand -hex 24`"
        )
    return token


class Note(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    worker: str
    url: str
    tokens: Tokens

    def link(self, role: Role) -> str:
        """A browser sends a fragment nowhere: in no request, and in no Referer."""
        return f"{self.url}#token={getattr(self.tokens, role)}"


@contextmanager
def posted(note: Note, workers: Path) -> Iterator[None]:
    """Only its owner can read the file. It is locked meanwhile, so one left by a crash is known as such."""
    path = workers / f"{note.worker}.console"
    with NamedTemporaryFile(dir=workers, delete=False) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(msgspec.json.encode(note))
        file.flush()
        os.replace(file.name, path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def running_consoles(root: Path, env_name: str) -> list[Note]:
    notes = []
    for path in sorted((root / ".headrace" / "workers" / env_name).glob("*.console")):
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                notes.append(load_json(file.read(), Note, VERSION, str(path)))
    return notes
