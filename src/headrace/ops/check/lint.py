"""Every fault of a workspace's own files."""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pydantic import ValidationError

from headrace.config.documents import parse_document
from headrace.contracts.diff.model import parse_version
from headrace.contracts.diff.streams import kept_schema_changes
from headrace.contracts.loader import lint_without_schema, load_contract
from headrace.contracts.pipeline import Pipeline
from headrace.contracts.stream import Stream, counterpart_fault
from headrace.core.errors import ConfigError, Finding, InvalidFiles
from headrace.ops.check.fixtures import is_fixtures
from headrace.ops.check.report import CheckFinding, Severity
from headrace.ops.check.workspace import YAML, CheckedWorkspace

_NO_OWNER = "the contract has no owner; add a team with a name, or a member whose role is owner"
_EMPTY = "{apiVersion: v3.2.0, kind: DataContract, id: empty, version: 0.0.0}"


def lint(files: CheckedWorkspace) -> Iterator[CheckFinding]:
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


def guarded(look: Callable[[], Iterator[CheckFinding]], file: str) -> Iterator[CheckFinding]:
    try:
        yield from look()
    except ConfigError as error:
        yield from faults(error, file)
    except OSError as error:
        yield CheckFinding(
            file, 1, "error", "lint", f"cannot be read: {error.strerror}", "check its permissions"
        )


def faults(error: ConfigError, file: str) -> list[CheckFinding]:
    whole = Finding(file, 1, str(error).removeprefix(f"{file}: "))
    return [
        CheckFinding.of_finding(one)
        for one in (error.findings if isinstance(error, InvalidFiles) else [whole])
    ]


def _stream(files: CheckedWorkspace, name: str) -> Iterator[CheckFinding]:
    try:
        stream = files.stream(name)
    except ConfigError:
        yield from _behind_a_fault(files, name)
        raise
    for version in filter(None, (stream, stream.previous)):
        yield from _sense(version)
        yield from _counterparts(files, version)
    yield from map(CheckFinding.of_change, kept_schema_changes(files.edition(name)))


def _sense(stream: Stream) -> Iterator[CheckFinding]:
    contract = stream.contract
    yield from (CheckFinding.of_finding(one, "unenforced", "note") for one in contract.unenforced)
    if not contract.responsible("").owner:
        yield CheckFinding.of_finding(replace(contract.source["team"].place, message=_NO_OWNER))
    if not parse_version(contract.version):
        message = f"version {contract.version} cannot be ordered; write one like 1.0.0"
        yield CheckFinding.of_finding(replace(contract.source["version"].place, message=message))


def _counterparts(files: CheckedWorkspace, stream: Stream) -> Iterator[CheckFinding]:
    for one in stream.contract.objectives:
        if other := one.counterpart:
            sound = files.sound_streams()
            is_faulty = other.stream in files.names() and other.stream not in sound
            if not is_faulty and (fault := counterpart_fault(other, sound)):
                yield CheckFinding.of_finding(replace(one.place, message=fault))


def _behind_a_fault(files: CheckedWorkspace, name: str) -> Iterator[CheckFinding]:
    """Loading stops at the first faulty file of a stream. This looks at each of the others."""
    for index, pair in enumerate(files.pairs(name)):
        contract, schema = (file if file and os.path.isfile(files.root / file) else None for file in pair)
        broken = list(guarded(partial(_schema_alone, files, schema), schema)) if schema else []
        yield from broken
        if contract and schema and not broken:
            yield from guarded(partial(_pair, files, contract, schema), contract)
        elif contract:
            yield from guarded(partial(_contract_alone, files, contract, "error"), contract)
        if schema and not broken and index == 0:
            yield from _unknown_fields(files, name, schema)


def _pair(files: CheckedWorkspace, contract: str, schema_file: str) -> Iterator[CheckFinding]:
    schema, document = files.schema(schema_file), files.document(contract)
    yield from (one for one in _contract_alone(files, contract, "error") if one.message in _NO_OWNER)
    load_contract(document, schema.name, schema.columns, schema.recursions)


def _unknown_fields(files: CheckedWorkspace, name: str, schema_file: str) -> Iterator[CheckFinding]:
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
                yield CheckFinding.of_finding(document.finding(location, message))


def _contract_alone(files: CheckedWorkspace, file: str, unowned: Severity) -> Iterator[CheckFinding]:
    document = files.document(file)
    report, owner = lint_without_schema(document)
    yield from (CheckFinding.of_finding(finding) for _, finding in report.faults)
    yield from (CheckFinding.of_finding(finding, "unenforced", "note") for finding in report.unenforced)
    if not owner and isinstance(document.data, dict):
        yield CheckFinding.of_finding(document.finding(["team"], _NO_OWNER), severity=unowned)
    if unowned != "error":
        yield CheckFinding(
            file, 1, "note", "unenforced", "no pipeline names this contract", "write one to enforce it"
        )


def _schema_alone(files: CheckedWorkspace, file: str) -> Iterator[CheckFinding]:
    files.schema(file)
    yield from ()


def _join(files: CheckedWorkspace, name: str) -> Iterator[CheckFinding]:
    files.join(name)
    yield from ()


def _connector(files: CheckedWorkspace, name: str, file: str) -> Iterator[CheckFinding]:
    """Reads no secret, and runs none of its Python."""
    from headrace.connectors.config.files import connector_warnings, load_connector, target_stream

    connector, document = load_connector(files, name), files.document(file)
    for module in (one for one in files.scripts(file) if not (files.root / one).is_file()):
        message = f"there is no file {module}; paths start at the workspace's root"
        yield CheckFinding.of_finding(document.finding(["python"], message))
    if stream := files.sound_streams().get(connector.stream):
        try:
            target_stream(name, connector, stream)
        except ConfigError as error:
            yield CheckFinding.of_finding(document.finding(["version"], str(error)))
        for caution in connector_warnings(name, connector, stream):
            yield CheckFinding.of_finding(document.finding(["stream"], caution), severity="warning")
