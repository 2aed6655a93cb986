"""A workspace: the folder that holds a team's pipelines, contracts and schemas."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from headrace.config.documents import Document, Location, read_document, read_text, suggestion
from headrace.contracts.overrides import allowances
from headrace.core.errors import ConfigError, Finding, InvalidFiles

# Polars, Arrow and the SQL parser take a second to load, so they wait until a stream is.
if TYPE_CHECKING:
    from headrace.contracts.join import Join
    from headrace.contracts.pipeline import Pipeline
    from headrace.contracts.stream import Stream
    from headrace.schemas.format import RecordSchema

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")

T = TypeVar("T")


@dataclass(frozen=True)
class Workspace:
    root: Path

    def names(self) -> list[str]:
        """Of the streams."""
        return [name for name, file in self.pipeline_files().items() if not self._is_join(file)]

    def join_names(self) -> list[str]:
        return [name for name, file in self.pipeline_files().items() if self._is_join(file)]

    def streams(self) -> list["Stream"]:
        """Every stream. Raises InvalidFiles with the faults of all of them."""
        return _each(self.stream, self.names())

    def joins(self) -> list["Join"]:
        return _each(self.join, self.join_names())

    def join(self, name: str) -> "Join":
        from headrace.contracts.join import Join, JoinPipeline

        document = self.document(self.pipeline_file(name))
        pipeline, known = document.parse(JoinPipeline), self.names()
        names = {"left": pipeline.join.left, "right": pipeline.join.right}
        if unknown := {side: one for side, one in names.items() if one not in known}:
            raise InvalidFiles(
                document.finding(["join", side], f"there is no stream {one}{suggestion(one, known)}")
                for side, one in unknown.items()
            )
        left, right = _each(self.stream, list(names.values()))
        join = Join(name, pipeline, (left, right))
        if findings := [document.finding(*fault) for fault in join.faults()]:
            raise InvalidFiles(findings)
        return join

    def stream(self, name: str) -> "Stream":
        from headrace.contracts.migration import Migration
        from headrace.contracts.pipeline import Pipeline

        document = self.document(self.pipeline_file(name))
        if self._is_join(document.file):
            raise ConfigError(f"{name} is a join, and this needs a stream")
        pipeline = document.parse(Pipeline)
        stream = self._version(name, pipeline, document, [])
        if old := pipeline.previous:
            own = {"contract": old.contract, "schema_file": old.schema_file, "previous": None}
            previous = self._version(name, pipeline.model_copy(update=own), document, ["previous"])
            lacking = stream.schema.paths - previous.schema.paths
            stream = replace(stream, previous=replace(previous, pipeline=previous.pipeline.without(lacking)))
        faults = [*stream.faults(), *(Migration(stream).faults() if old else ())]
        if findings := [document.finding(*fault) for fault in faults]:
            raise InvalidFiles(findings)
        return stream

    def document(self, file: str) -> Document:
        return read_document(self.root, file)

    def pipeline_file(self, name: str) -> str:
        files = self.pipeline_files()
        if name not in files:
            raise ConfigError(f"there is no stream {name}{suggestion(name, files) or '; see pipelines/'}")
        return files[name]

    def _version(self, name: str, pipeline: "Pipeline", document: Document, place: Location) -> "Stream":
        from headrace.contracts.loader import load_contract
        from headrace.contracts.odcs.personal import labelled_in_schema
        from headrace.contracts.stream import Stream

        self._require_files(document, place, contract=pipeline.contract, schema=pipeline.schema_file)
        schema = self.schema(pipeline.schema_file)
        written = self.document(pipeline.contract)
        contract = load_contract(
            written, schema.name, schema.columns, schema.recursions, labelled_in_schema(schema)
        )
        allowances(written)
        return Stream(name, pipeline, schema, contract)

    def pipeline_files(self) -> dict[str, str]:
        files: dict[str, str] = {}
        for path in sorted((self.root / "pipelines").glob("[!.]*")):
            if path.suffix.lower() in (".yaml", ".yml"):
                file = f"pipelines/{path.name}"
                if not _NAME.fullmatch(path.stem):
                    raise ConfigError(
                        f"{file}: a stream's name takes letters, digits, `.`, `_` and `-`; rename it"
                    )
                if files.setdefault(path.stem, file) != file:
                    raise ConfigError(f"{file} and {files[path.stem]} name the same stream; remove one")
        if not files:
            raise ConfigError(
                f"{self.root} has no pipelines/*.yaml; go to a workspace, or `headrace init DIR`"
            )
        return files

    def _is_join(self, file: str) -> bool:
        """A file that cannot be read counts as a stream's, whose loading reports the fault."""
        with suppress(ConfigError):
            data = self.document(file).data
            return isinstance(data, dict) and "join" in data
        return False

    def _require_files(self, document: Document, place: Location, **files: str) -> None:
        missing = [
            document.finding([*place, key], f"there is no file {file}; paths start at the workspace's root")
            for key, file in files.items()
            if not os.path.isfile(self.root / file)
        ]
        if missing:
            raise InvalidFiles(missing)

    def schema(self, file: str) -> "RecordSchema":
        from headrace.schemas.format import RecordSchema

        if file.endswith(".proto"):
            raise InvalidFiles(
                [Finding(file, 1, "Protobuf is not supported yet; give an Avro schema (.avsc)")]
            )
        try:
            text = read_text(self.root / file, file)
            json.loads(text)
            return RecordSchema.parse(text)
        except json.JSONDecodeError as error:
            raise InvalidFiles([Finding(file, error.lineno, f"not valid JSON: {error.msg}")]) from None
        except OSError as error:
            raise ConfigError(f"{file}: {error.strerror}") from None
        except RecursionError:
            raise InvalidFiles([Finding(file, 1, "it is nested too deeply; flatten it")]) from None
        except ValueError as error:
            raise InvalidFiles([Finding(file, 1, str(error))]) from None


def _each(load: Callable[[str], T], names: list[str]) -> list[T]:
    loaded, findings = [], []
    for name in names:
        try:
            loaded.append(load(name))
        except InvalidFiles as error:
            findings += error.findings
    if findings:
        raise InvalidFiles(findings)
    return loaded
