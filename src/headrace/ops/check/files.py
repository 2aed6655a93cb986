"""A workspace as a check reads it: each stream loaded once, and no fault hiding another."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from headrace.client.workspace import Workspace
from headrace.contracts.evolution.shapes import KEPT
from headrace.contracts.evolution.streams import Edition
from headrace.contracts.evolution.version import Version, number_of
from headrace.contracts.stream import Stream
from headrace.documents import Document, read_document
from headrace.errors import ConfigError, InvalidFiles
from headrace.schemas.avro import AvroSchema

YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class Files(Workspace):
    _streams: dict[str, Stream | ConfigError] = field(default_factory=dict, repr=False, compare=False)
    _documents: dict[str, Document] = field(default_factory=dict, repr=False, compare=False)

    def listed(self, folder: str, *suffixes: str, deep: bool = True) -> list[str]:
        paths = (self.root / folder).glob("**/[!.]*" if deep else "[!.]*")
        found = (path for path in paths if path.suffix.lower() in suffixes and not path.is_dir())
        return sorted(path.relative_to(self.root).as_posix() for path in found)

    @cached_property
    def pipelines(self) -> dict[str, str]:
        """Their files, by name. Whether the names are good ones is for `misnamed` to say."""
        return {Path(file).stem: file for file in self.listed("pipelines", *YAML, deep=False)}

    @cached_property
    def connectors(self) -> dict[str, str]:
        return {Path(file).stem: file for file in self.listed("connectors", *YAML, deep=False)}

    def misnamed(self) -> ConfigError | None:
        try:
            super()._pipeline_files()
        except ConfigError as error:
            return error if self.pipelines else None
        return None

    def document(self, file: str) -> Document:
        if file not in self._documents:
            self._documents[file] = read_document(self.root, file)
        return self._documents[file]

    def schema(self, file: str) -> AvroSchema:
        try:
            return self._schema(file)
        except OSError as error:
            raise ConfigError(f"{file}: {error.strerror}") from None

    def stream(self, name: str) -> Stream:
        if name not in self._streams:
            try:
                self._streams[name] = super().stream(name)
            except ConfigError as error:
                self._streams[name] = error
        if isinstance(found := self._streams[name], ConfigError):
            raise found
        return found

    def sound_streams(self) -> dict[str, Stream]:
        found = {}
        for name in self.names():
            with suppress(ConfigError):
                found[name] = self.stream(name)
        return found

    def edition(self, name: str) -> Edition:
        stream = self.stream(name)
        previous = self._with_kept(stream.previous) if stream.previous else None
        return Edition(self.document(self.pipelines[name]), self._with_kept(stream), previous)

    def pairs(self, name: str) -> list[tuple[str | None, str | None]]:
        """The contract and schema of each version that a pipeline names, however faulty it is otherwise."""
        with suppress(ConfigError):
            data = self.document(self.pipelines[name]).data
            holders = [data, data.get("previous")] if isinstance(data, dict) else []
            return [
                (_text(one, "contract"), _text(one, "schema")) for one in holders if isinstance(one, dict)
            ]
        return []

    def scripts(self, *connectors: str) -> set[str]:
        """The Python files that these connector files name, or else that any does."""
        found = set()
        for file in connectors or self.connectors.values():
            with suppress(ConfigError):
                data = self.document(file).data
                found.add((isinstance(data, dict) and _text(data, "python")) or "")
        return {module for name in found if (module := name.rpartition(":")[0]).endswith(".py")}

    def kept(self, name: str) -> list[str]:
        return self.listed(f"{KEPT}/{name}", ".avsc")

    def contents(self, *files: str | None) -> dict[str, bytes]:
        paths = {file: self.root / file for file in files if file}
        return {file: path.read_bytes() for file, path in paths.items() if path.is_file()}

    def stream_contents(self, name: str) -> dict[str, bytes]:
        named = (file for pair in self.pairs(name) for file in pair)
        return self.contents(self.pipelines[name], *named, *self.kept(name))

    def _with_kept(self, stream: Stream) -> Version:
        """A faulty kept schema is lint's to report."""
        kept, own = {}, number_of(stream.contract.version)
        for file in self.kept(stream.name):
            number = number_of(Path(file).stem)
            if not (number and own) or number.major == own.major:
                with suppress(InvalidFiles):
                    kept[file] = self.schema(file)
        return Version(stream, (self.root / stream.pipeline.schema_file).read_text("utf-8-sig"), kept)

    def _pipeline_files(self) -> dict[str, str]:
        return self.pipelines

    def _is_join(self, file: str) -> bool:
        with suppress(ConfigError):
            return isinstance(data := self.document(file).data, dict) and "join" in data
        return False


def _text(holder: dict[str, object], key: str) -> str | None:
    return value if isinstance(value := holder.get(key), str) and "\0" not in value else None
