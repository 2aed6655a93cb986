"""Every fault of a workspace's own files."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pydantic import ValidationError

from headrace.contracts.alone import lint_alone
from headrace.contracts.counterparts import counterpart_fault
from headrace.contracts.evolution.streams import kept_faults
from headrace.contracts.evolution.version import number_of
from headrace.contracts.odcs import load_contract
from headrace.contracts.pipeline import Pipeline
from headrace.contracts.stream import Stream
from headrace.documents import parse_document
from headrace.errors import ConfigError, Finding, InvalidFiles
from headrace.ops.check.files import YAML, Files
from headrace.ops.check.fixtures import is_fixtures
from headrace.ops.check.report import Remark, Severity

_NO_OWNER = "the contract has no owner; add a team with a name, or a member whose role is owner"
_EMPTY = "{apiVersion: v3.2.0, kind: DataContract, id: empty, version: 0.0.0}"


def lint(files: Files) -> Iterator[Remark]:
    if error := files.misnamed():
        yield from faults(error, str(error).split(":")[0].split(" and ")[0])
    for name in files.names():
        yield from guarded(partial(_stream, files, name), files.pipelines[name])
    for name in files.join_names():
        yield from guarded(partial(_join, files, name), files.pipelines[name])
    for name, file in files.connectors.items():
        yield from guarded(partial(_connector, files, name, file), file)
    pairs = (pair for name in files.names() for pair in files.pairs(name))
    named = {posixpath.normpath(file) for pair in pairs for file in pair if file}
    for file in files.listed("contracts", *YAML):
        if file not in named and not is_fixtures(file):
            yield from guarded(partial(_contract_alone, files, file, "warning"), file)
    for file in set(files.listed("schemas", ".avsc")) - named:
        # An enum that other programs share, say, is sound Avro, though no stream could have it.
        found = guarded(partial(_schema_alone, files, file), file)
        yield from (one for one in found if "top level must be a record" not in one.message)


def guarded(look: Callable[[], Iterator[Remark]], file: str) -> Iterator[Remark]:
    try:
        yield from look()
    except ConfigError as error:
        yield from faults(error, file)
    except OSError as error:
        yield Remark(file, 1, "error", "lint", f"cannot be read: {error.strerror}", "check its permissions")


def faults(error: ConfigError, file: str) -> list[Remark]:
    whole = Finding(file, 1, str(error).removeprefix(f"{file}: "))
    return [
        Remark.of_finding(one) for one in (error.findings if isinstance(error, InvalidFiles) else [whole])
    ]


def _stream(files: Files, name: str) -> Iterator[Remark]:
    try:
        stream = files.stream(name)
    except ConfigError:
        yield from _behind_a_fault(files, name)
        raise
    for version in filter(None, (stream, stream.previous)):
        yield from _sense(version)
        yield from _counterparts(files, version)
    yield from map(Remark.of_change, kept_faults(files.edition(name)))


def _sense(stream: Stream) -> Iterator[Remark]:
    contract = stream.contract
    yield from (Remark.of_finding(one, "unenforced", "note") for one in contract.unenforced)
    if not contract.responsible("").owner:
        yield Remark.of_finding(replace(contract.source["team"].place, message=_NO_OWNER))
    if not number_of(contract.version):
        message = f"version {contract.version} cannot be ordered; write one like 1.0.0"
        yield Remark.of_finding(replace(contract.source["version"].place, message=message))


def _counterparts(files: Files, stream: Stream) -> Iterator[Remark]:
    for one in stream.contract.objectives:
        if other := one.counterpart:
            sound = files.sound_streams()
            is_faulty = other.stream in files.names() and other.stream not in sound
            if not is_faulty and (fault := counterpart_fault(other, sound)):
                yield Remark.of_finding(replace(one.place, message=fault))


def _behind_a_fault(files: Files, name: str) -> Iterator[Remark]:
    """Loading stops at the first faulty file of a stream. This looks at each of the others."""
    for index, pair in enumerate(files.pairs(name)):
        contract, schema = (file if file and (files.root / file).is_file() else None for file in pair)
        broken = list(guarded(partial(_schema_alone, files, schema), schema)) if schema else []
        yield from broken
        if contract and schema and not broken:
            yield from guarded(partial(_pair, files, contract, schema), contract)
        elif contract:
            yield from guarded(partial(_contract_alone, files, contract, "error"), contract)
        if schema and not broken and index == 0:
            yield from _unknown_fields(files, name, schema)


def _pair(files: Files, contract: str, schema_file: str) -> Iterator[Remark]:
    schema, document = files.schema(schema_file), files.document(contract)
    yield from (one for one in _contract_alone(files, contract, "error") if one.message in _NO_OWNER)
    load_contract(document, schema.name, schema.columns, schema.recursions)


def _unknown_fields(files: Files, name: str, schema_file: str) -> Iterator[Remark]:
    """Those that the sound keys of a pipeline name. The contract has no say in that."""
    document, schema = files.document(files.pipelines[name]), files.schema(schema_file)
    data = {**document.data, "contract": "", "previous": None}
    try:
        Pipeline.model_validate(data)
    except ValidationError as error:
        faulty = {fault["loc"][0] for fault in error.errors() if fault["loc"]}
        data = {key: value for key, value in data.items() if key not in faulty}
    with suppress(ValidationError):
        empty = load_contract(parse_document(_EMPTY, ""), schema.name, schema.columns)
        for location, message in Stream(name, Pipeline.model_validate(data), schema, empty).faults():
            if message.startswith(f"{schema_file} has no field") and not document.data.get("previous"):
                yield Remark.of_finding(document.finding(location, message))


def _contract_alone(files: Files, file: str, unowned: Severity) -> Iterator[Remark]:
    document = files.document(file)
    report, owner = lint_alone(document)
    yield from (Remark.of_finding(finding) for _, finding in report.faults)
    yield from (Remark.of_finding(finding, "unenforced", "note") for finding in report.unenforced)
    if not owner and isinstance(document.data, dict):
        yield Remark.of_finding(document.finding(["team"], _NO_OWNER), severity=unowned)
    if unowned != "error":
        yield Remark(
            file, 1, "note", "unenforced", "no pipeline names this contract", "write one to enforce it"
        )


def _schema_alone(files: Files, file: str) -> Iterator[Remark]:
    files.schema(file)
    yield from ()


def _join(files: Files, name: str) -> Iterator[Remark]:
    files.join(name)
    yield from ()


def _connector(files: Files, name: str, file: str) -> Iterator[Remark]:
    """Reads no secret, and runs none of its Python."""
    from headrace.connectors.folder import cautions, load_connector

    connector, document = load_connector(files, name), files.document(file)
    for module in (one for one in files.scripts(file) if not (files.root / one).is_file()):
        message = f"there is no file {module}; paths start at the workspace's root"
        yield Remark.of_finding(document.finding(["python"], message))
    if stream := files.sound_streams().get(connector.stream):
        for caution in cautions(name, connector, stream):
            yield Remark.of_finding(document.finding(["stream"], caution), severity="warning")
