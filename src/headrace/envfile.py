"""Reads one environment of `headrace.toml`, with every fault at its line and no secret in any."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from headrace.documents import describe_fault, suggestion
from headrace.environments import EnvironmentTable, LocalTable, RegistryTable, WorkspaceFile
from headrace.errors import ConfigError, Finding, InvalidFiles
from headrace.librdkafka import client_fault, setting_fault
from headrace.tomlfile import read_toml

FILE = "headrace.toml"
LOCAL = "local"

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?")
_SECRET_SETTING = re.compile(r"password|passphrase|secret|\.pem$|\.config$")
_ADDRESSES = ("bootstrap", "registry", "redis")

Keys = tuple[str, ...]
ModelT = TypeVar("ModelT", bound=BaseModel)


def read_environment(root: Path, name: str) -> tuple[LocalTable, tuple[Finding, ...]]:
    """Variables are filled in, client settings flat and checked, and paths absolute.

    Only the monitor needs the secrets of webhooks, so faults in those variables are given and not raised.
    """
    return _Reading(root, name).table()


class _Reading:
    def __init__(self, root: Path, name: str) -> None:
        self._root, self._name, self._at = root.resolve(), name, ("env", name)
        self._document = read_toml(root, FILE)
        self._findings: list[Finding] = []
        self._secrets: set[str] = set()

    def table(self) -> tuple[LocalTable, tuple[Finding, ...]]:
        chosen = dict(self._chosen())
        alerts = chosen.pop("alerts", {})
        data = self._expand(chosen, self._at)
        self._raise_findings()
        alerts = self._expand(alerts, (*self._at, "alerts"))
        unset, self._findings = tuple(self._findings), []
        data["alerts"] = {} if unset else alerts
        table = self._parse(LocalTable if self._name == LOCAL else EnvironmentTable, data, self._at)
        checked: dict[str, Any] = {
            part: self._client(table, part) for part in ("kafka", "consumer", "producer")
        }
        if isinstance(table, EnvironmentTable):
            checked["registry"] = self._registry(table.registry)
        self._raise_findings()
        return self._workable(table.model_copy(update=checked)), unset

    def _chosen(self) -> dict[str, Any]:
        tables = {LOCAL: {}, **self._parse(WorkspaceFile, self._document.data, ()).env}
        if self._name not in tables:
            raise self._unknown(list(tables))
        for key in _ADDRESSES:
            if self._name == LOCAL and key in tables[LOCAL]:
                self._report(
                    (*self._at, key), "`local` is the local stack; give this environment another name"
                )
        return tables[self._name]

    def _unknown(self, known: list[str]) -> ConfigError:
        if not (self._root / FILE).exists():
            return ConfigError(f"no environment {self._name}: there is no {FILE} in {self._root}")
        message = f"no environment {self._name} among {', '.join(known)}"
        advice = suggestion(self._name, known) or f"; add [env.{self._name}]"
        return InvalidFiles([self._document.finding(("env",), message + advice)])

    def _parse(self, model: type[ModelT], data: Any, at: Keys) -> ModelT:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            faults = [{**fault, "loc": (*at, *fault["loc"])} for fault in error.errors()]
            raise InvalidFiles(
                self._document.finding(fault["loc"], describe_fault(fault, model))  # type: ignore[arg-type]
                for fault in faults
            ) from None

    def _expand(self, value: Any, at: Keys) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(item, (*at, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item, at) for item in value]
        return _VARIABLE.sub(lambda use: self._variable(use, at), value) if isinstance(value, str) else value

    def _variable(self, use: re.Match[str], at: Keys) -> str:
        if use[0] == "$${":
            return "${"
        if not use[1]:
            self._report(at, "write a variable as ${NAME}, and a plain ${ as $${")
        elif use[1] not in os.environ:
            self._report(at, f"the environment variable {use[1]} is not set; export it first")
        value = os.environ.get(use[1] or "", "")
        self._secrets.add(value)
        return value

    def _client(self, table: LocalTable, part: str) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for keys, value in _leaves(getattr(table, part)):
            name, at = ".".join(keys), (*self._at, part, *keys)
            if _SECRET_SETTING.search(name):
                self._secrets.add(str(value))
            if name in settings:
                self._report(at, "is given twice, with quotes and without; remove one")
            elif not isinstance(value, str | int | float):
                self._report(at, "must be text, a number, true or false")
            elif fault := setting_fault(name, value):
                self._report(at, self._masked(fault))
            settings[name] = self._file(value, at) if _names_a_file(name, value) else value
        return settings

    def _registry(self, registry: RegistryTable) -> RegistryTable:
        files = {key: path for key in ("ca", "certificate", "key") if (path := getattr(registry, key))}
        return registry.model_copy(
            update={key: self._file(path, (*self._at, "registry", key)) for key, path in files.items()}
        )

    def _file(self, path: str, at: Keys) -> str:
        found = self._root / os.path.expanduser(path)
        if not os.path.exists(found):
            self._report(at, "no such file; a relative path starts at the workspace")
        return str(found)

    def _workable(self, table: LocalTable) -> LocalTable:
        for role in ("consumer", "producer"):
            own = getattr(table, role)
            if (own or table.kafka) and (fault := client_fault(role, {**table.kafka, **own})):
                self._report((*self._at, role if own else "kafka"), self._masked(fault))
                self._raise_findings()
        return table

    def _masked(self, fault: str) -> str:
        """librdkafka quotes the values that it refuses."""
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            fault = fault.replace(secret, "***")
        return fault

    def _report(self, at: Keys, message: str) -> None:
        self._findings.append(self._document.finding(at, f"{'.'.join(at)}: {message}"))

    def _raise_findings(self) -> None:
        if self._findings:
            raise InvalidFiles(self._findings)


def _leaves(table: dict[str, Any], above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """TOML reads a dotted key without quotes as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _names_a_file(name: str, value: object) -> bool:
    """`probe` tells librdkafka to look for the system's certificates."""
    return name.endswith(".location") and isinstance(value, str) and value not in ("", "probe")
