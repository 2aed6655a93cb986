"""The little that `list` needs of a contract, cached on disk: compiling one takes longer than the rest."""

from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Self

import msgspec
import xxhash

from headrace.durations import milliseconds
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.index import path_of, save


class Outline(msgspec.Struct):
    #: The release that made it, and a digest of each file that it was made from.
    version: str
    files: dict[str, str]
    hidden: frozenset[str]
    #: Each rule's owner, and its repair target in milliseconds; for any other rule, under the empty name.
    owners: dict[str, tuple[str | None, int | None]]

    @classmethod
    def current(cls, quarantine: Quarantine) -> Self:
        workspace, path = quarantine.workspace, path_of(quarantine).with_suffix(".outline")
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.msgpack.decode(path.read_bytes(), type=cls)
            alike = saved.version == version("headrace") and saved.files == _digests(
                workspace.root, saved.files
            )
            if alike and workspace.pipeline_file(quarantine.name) in saved.files:
                return saved
        outline = cls._made(quarantine)
        with suppress(OSError):
            save(path, outline)
        return outline

    @classmethod
    def _made(cls, quarantine: Quarantine) -> Self:
        """The digests are taken before the contract is read, so an edit meanwhile cannot pass for seen."""
        workspace, pipelines = quarantine.workspace, [one.pipeline for one in quarantine.whole.versions]
        names = [file for one in pipelines for file in (one.contract, one.schema_file)]
        files = _digests(workspace.root, [workspace.pipeline_file(quarantine.name), *names])
        stream = workspace.stream(quarantine.name)
        contracts = [one.contract for one in reversed(stream.versions)]
        owners = {
            rule: (owner, milliseconds(within) if within else None)
            for contract in contracts
            for rule in ("", *contract.owners)
            for owner, within in [contract.responsible(rule)]
        }
        personal = frozenset(path for contract in contracts for path in contract.personal)
        return cls(version("headrace"), files, personal, owners)

    def responsible(self, rule: str) -> tuple[str | None, int | None]:
        return self.owners.get(rule, self.owners[""])


def _digests(root: Path, files: Iterable[str]) -> dict[str, str]:
    return {file: xxhash.xxh3_128_hexdigest((root / file).read_bytes()) for file in files}
