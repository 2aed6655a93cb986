"""Approved files on this machine's disk, from which they are loaded like any workspace."""

import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from headrace.client.audit_log import AuditLog
from headrace.client.workspace import Workspace
from headrace.errors import ConfigError
from headrace.governance.events import Files, digest_of
from headrace.governance.policy import FILE, parse_policy
from headrace.ops.change.trees import write_tree
from headrace.pipelines.state.disk import unusable
from headrace.settings import Environment
from headrace.stackdir import data_directory


def checkout(env: Environment, tree: Files) -> Workspace:
    """The same files always give the same workspace."""
    place = _shelf(env.cache) / digest_of(msgspec.json.encode(tree, order="sorted"))[:32]
    if not place.exists():
        try:
            with tempfile.TemporaryDirectory(dir=place.parent) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                write_tree(tree, draft)
                with suppress(OSError):  # Another process came first.
                    draft.rename(place)
        except OSError as error:
            raise unusable(place.parent, error) from None
    return Workspace(place)


def require_known_founders(log: AuditLog, folder: Workspace) -> None:
    """A connector runs code and sends secrets, so a first policy that anyone could have written won't do."""
    if log.env.pin or not (book := log.book()).governed:
        return
    with suppress(OSError, ValueError, ConfigError):
        known = parse_policy((folder.root / FILE).read_text(encoding="utf-8-sig"), log.env.name)
        founders = parse_policy(book.first[FILE], log.env.name).people.values()
        if all(known.owner(key) for person in founders for key in person.key):
            return
    raise ConfigError(
        f"connectors of {log.env.name} run only under a pin; put the one that `change init` printed under "
        f"[env.{log.env.name}] in headrace.toml"
    )


def _shelf(folder: Path | None) -> Path:
    if folder:
        with suppress(OSError):
            (shelf := data_directory(folder.parent) / "approved").mkdir(exist_ok=True)
            return shelf
    return Path(_scratch().name)


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    """For a workspace that cannot be written to. It goes when the process ends."""
    return tempfile.TemporaryDirectory(prefix="headrace-")
