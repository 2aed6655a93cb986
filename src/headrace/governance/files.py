"""Between a workspace on disk and the governed tree of text.

Keeping secrets out of the audit topic, from which nothing can be removed.

Approved files on this machine's disk, from which they are loaded like any workspace.
"""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from headrace.config.documents import Location, parse_document
from headrace.config.settings import Environment
from headrace.config.stack_directory import data_directory
from headrace.contracts.workspace import Workspace
from headrace.core.disk import unwritable_error
from headrace.core.errors import ConfigError, Finding, InvalidFiles
from headrace.governance.audit_log import AuditLog
from headrace.governance.chain import MAX_EVENT_BYTES
from headrace.governance.events import Files, digest_of
from headrace.governance.policy import POLICY_FILE, parse_policy
from headrace.governance.resources import describe, is_entry, kept_schema_owner


def read_tree(root: Path) -> Files:
    """The policy, pipelines and connectors, with the files that they name and no others."""
    found = [
        f"{folder}/{path.name}" for folder in ("pipelines", "connectors") for path in root.glob(f"{folder}/*")
    ]
    tree = {}
    for entry in sorted(filter(is_entry, [POLICY_FILE, *found])):
        tree[entry] = _text(root, entry)
        tree |= {path: _text(root, path) for path in describe(entry, tree[entry])[1]}
    resources = {describe(entry, tree[entry])[0] for entry in filter(is_entry, tree)}
    kept = (path.relative_to(root).as_posix() for path in root.glob("schemas/kept/**/*"))
    return tree | {path: _text(root, path) for path in kept if kept_schema_owner(path) in resources}


def write_tree(tree: Files, root: Path) -> Workspace:
    """Into an empty folder. The fold has seen to it that no path leaves that."""
    for path, text in tree.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text, encoding="utf-8")
    return Workspace(root)


@contextmanager
def checked_out(tree: Files) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        yield write_tree(tree, Path(folder))


def _text(root: Path, path: str) -> str:
    """Line ends and a byte order mark are a checkout's own, and no change."""
    try:
        if (root / path).stat().st_size > MAX_EVENT_BYTES:
            raise ConfigError(
                f"{path} is over {MAX_EVENT_BYTES // 2**20} MiB, the most that a proposal holds"
            )
        return (root / path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidFiles([Finding(path, 1, "not UTF-8 text; save it as UTF-8")]) from None
    except OSError as error:
        advice = "; write one that lists `people` and `rules`" if path == POLICY_FILE else ""
        raise ConfigError(f"{path}: {error.strerror}{advice}") from None


_NAME = r"(?:authorization|cookie|passw(?:or)?d|secret|token|credentials?|(?:api|access|secret).?key)"
_SECRET_NAME = re.compile(rf"{_NAME}$|^(?:key|sig|signature)$", re.IGNORECASE)
_ASSIGNED = re.compile(
    rf"""{_NAME}["']?\s*[=:]\s*b?["'](?:Bearer |Basic )?[\w+/=.-]{{12,}}["']""", re.IGNORECASE
)
_LOGIN = re.compile(r"://[^/\s:@]*:(?!\$?\{)[^/\s@]+@")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_ADVICE = "this looks like a secret, and the audit keeps files for ever; take it from a ${VARIABLE}"


def require_no_secrets(files: Mapping[str, str | None]) -> None:
    """Raises InvalidFiles. It goes by names and shapes, so it cannot find every secret."""
    if findings := [one for path, text in files.items() if text for one in _suspects(path, text)]:
        raise InvalidFiles(findings)


def _suspects(path: str, text: str) -> Iterator[Finding]:
    patterns = (_LOGIN, _PRIVATE_KEY, _ASSIGNED) if path.endswith(".py") else (_LOGIN, _PRIVATE_KEY)
    for match in (match for pattern in patterns for match in pattern.finditer(text)):
        yield Finding(path, text.count("\n", 0, match.start()) + 1, _ADVICE)
    if path.startswith("connectors/") and is_entry(path):
        document = parse_document(text, path)
        data = document.data if isinstance(document.data, dict) else {}
        sent = {key: data.get(key) for key in ("query", "headers", "body", "options", "graphql")}
        sent["url"] = dict(parse_qsl(str(data.get("url")).partition("?")[2]))
        yield from (document.finding(place, _ADVICE) for place in _literals(sent, []))


def _literals(value: Any, place: Location) -> Iterator[Location]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(inner, str) and inner and "${" not in inner and _SECRET_NAME.search(str(key)):
                yield [*place, key]
            yield from _literals(inner, [*place, key])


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
            raise unwritable_error(place.parent, error) from None
    return Workspace(place)


def require_trusted_policy(log: AuditLog, folder: Workspace) -> None:
    """A connector runs code and sends secrets, so a first policy that anyone could have written won't do."""
    if log.env.pin or not (book := log.book()).governed:
        return
    with suppress(OSError, ValueError, ConfigError):
        known = parse_policy((folder.root / POLICY_FILE).read_text(encoding="utf-8-sig"), log.env.name)
        founders = parse_policy(book.first[POLICY_FILE], log.env.name).people.values()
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
