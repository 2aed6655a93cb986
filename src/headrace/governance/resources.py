"""The governed tree of files, and its resources: `stream/NAME`, `join/NAME`, `connector/NAME`, `policy`.

A resource is one entry file (a pipeline, a connector or the policy) with the files that it names. A stream
that reads more or less than one schema for each contract has a *listing* in the tree, a path on each line.
So no reader parses a schema to tell which events are valid.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from headrace.config.documents import parse_document
from headrace.contracts.overrides import OverrideAllowance, allowances
from headrace.core.errors import ConfigError
from headrace.governance.events import Changes, Files
from headrace.governance.policy import POLICY, POLICY_FILE

_ENTRY = re.compile(r"(pipelines|connectors)/([^./][^/]*)\.(?i:ya?ml)")
#: It decides which stored events are valid, so it must not follow `SCHEMA_SUFFIXES`: a proposal that every
#: reader has skipped would take effect. Kept schemas of other formats are in the stream's listing.
_KEPT = re.compile(r"schemas/kept/([^/]+)/(?:[^./][^/]*/)*[^./][^/]*\.(?i:avsc)")


class InvalidTree(ConfigError):
    """The files do not make a tree of resources."""


def is_entry(path: str) -> bool:
    return path == POLICY_FILE or bool(_ENTRY.fullmatch(path))


def kept_schema_owner(path: str) -> str | None:
    """The stream that keeps this file as an earlier schema, against which `check` tests changes."""
    match = _KEPT.fullmatch(path)
    return f"stream/{match[1]}" if match and _inside(path, path) == path else None


def listing_path(resource: str) -> str:
    """It is hidden, so no file of a workspace can be in its place."""
    return f".reads/{resource}"


@lru_cache(maxsize=4096)
def describe(path: str, text: str, listing: str | None = None) -> tuple[str, tuple[str, ...]]:
    """An entry file's resource, and the other files that it reads: a stream's contract first."""
    if not (match := _ENTRY.fullmatch(path)):
        return POLICY, ()
    data = parse_document(text, _inside(path, path)).data
    keys = data if isinstance(data, dict) else {}
    if match[1] == "connectors":
        module = str(keys.get("python")).rpartition(":")[0]
        return f"connector/{match[2]}", (_inside(module, path),) if module.endswith(".py") else ()
    if "join" in keys:
        return f"join/{match[2]}", ()
    resource, versions = f"stream/{match[2]}", versions_in(keys)
    if listing is None:
        named = [str(one.get(key)) for one in versions for key in ("contract", "schema")]
        return resource, tuple(_inside(one, path) for one in named)
    named = [*(str(one.get("contract")) for one in versions), *listing.splitlines()]
    return resource, (*(_inside(one, path) for one in named), listing_path(resource))


def versions_in(pipeline: dict[str, Any]) -> list[dict[str, Any]]:
    """The sections of a pipeline file that name a contract and its schema."""
    return [pipeline, previous] if isinstance(previous := pipeline.get("previous"), dict) else [pipeline]


def describe_in(tree: Mapping[str, str], path: str) -> tuple[str, tuple[str, ...]]:
    match = _ENTRY.fullmatch(path)
    return describe(path, tree[path], tree.get(listing_path(f"stream/{match[2]}")) if match else None)


def resources_of(tree: Mapping[str, str]) -> dict[str, Files]:
    """Each resource's files, its entry first. Raises InvalidTree for a missing or unused file."""
    found: dict[str, Files] = {}
    for path in sorted(filter(is_entry, tree)):
        resource, reads = describe_in(tree, path)
        if missing := [one for one in reads if one not in tree]:
            raise InvalidTree(f"{path} reads {missing[0]}, which is missing")
        if resource in found:
            raise InvalidTree(f"{path} is a second file for {resource}; remove one")
        found[resource] = {one: tree[one] for one in (path, *reads)}
    for path in tree:
        if (stream := kept_schema_owner(path)) and stream in found:
            found[stream][path] = tree[path]
    if both := tree.keys() & {str(folder) for path in tree for folder in PurePosixPath(path).parents}:
        raise InvalidTree(f"{min(both)} is both a file and a folder")
    if unread := set(tree).difference(*found.values()):
        raise InvalidTree(f"nothing reads {min(unread)}")
    return found


def with_changes(tree: Mapping[str, str], changes: Changes) -> Files:
    return {path: text for path, text in {**tree, **changes}.items() if text is not None}


def changes_between(old: Mapping[str, str], new: Mapping[str, str]) -> Changes:
    return {path: new.get(path) for path in sorted({*old, *new}) if old.get(path) != new.get(path)}


def affected(tree: Files, changes: Changes) -> dict[str, Files]:
    """The new files of each resource that the changes touch; none for one that they remove."""
    old, new = resources_of(tree), resources_of(with_changes(tree, changes))
    return {name: new.get(name, {}) for name in sorted({*old, *new}) if old.get(name) != new.get(name)}


def override_allowances(files: Files) -> Iterator[OverrideAllowance]:
    """Who may override which rule, by the contract among one stream's files."""
    for path in filter(is_entry, files):
        resource, reads = describe_in(files, path)
        if resource.startswith("stream/"):
            yield from allowances(parse_document(files[reads[0]], reads[0]))


def _inside(path: str, entry: str) -> str:
    plain = posixpath.normpath(path)
    if plain.startswith(("/", ".")) or len(plain.encode()) > 250 or not plain.isprintable() or "\\" in plain:
        raise InvalidTree(
            f"{entry}: {path} is hidden, too long or outside the workspace, so it cannot be governed"
        )
    return plain
