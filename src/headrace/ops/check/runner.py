"""The whole check, in order."""

import posixpath
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path

from headrace.catalog.versions import personal_fields
from headrace.config.settings import Environment
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.ops.check.comparison import compare
from headrace.ops.check.fixtures import FixtureFile, failures, is_beside, is_fixtures
from headrace.ops.check.lint import guarded, lint
from headrace.ops.check.report import CheckFinding, CheckReport, SampleImpact
from headrace.ops.check.workspace import YAML, CheckedWorkspace, open_base


def check(
    workspace: Workspace,
    base: str | Path | None = None,
    *,
    env: Environment | None = None,
    sample: int = 0,
    today: date | None = None,
) -> CheckReport:
    """`base` is a folder or a git ref. Without `env` no service is asked, and nothing is ever written.

    Faulty files are findings. Raises ConfigError if there is no such workspace or base, and Unreachable.
    """
    files = CheckedWorkspace(workspace.root)
    if not (listed := _listed(files)):
        raise ConfigError(
            f"{files.root} has no pipelines or contracts; go to a workspace, or `headrace init DIR`"
        )
    if sample and not env:
        raise ConfigError("a sample needs an environment; name one")
    tried: list[int] = []
    remarks = [*lint(files), *_fixture_remarks(files, tried)]
    with open_base(files.root, base) if base is not None else nullcontext() as old:
        outcomes = list(compare(old, files, today or datetime.now(UTC).date())) if old else []
        remarks += [CheckFinding.of_change(change) for _, changes in outcomes for change in changes]
        if old and files.pipelines and not old.pipelines:
            message, fix = f"the base {base} has no workspace, so all is new", "correct the base if it should"
            remarks.append(CheckFinding(min(files.pipelines.values()), 1, "warning", "base", message, fix))
        impacts, risky = _ask(env, files, old, sample, remarks) if env else ({}, set())
    changes = tuple(
        replace(one, risk="high") if one.kind == "stream" and one.name in risky else one
        for one, _ in outcomes
    )
    findings = tuple(sorted(set(remarks)))
    personal = {name: personal_fields(one) for name, one in files.sound_streams().items()}
    return CheckReport(
        None if base is None else str(base), listed, findings, changes, sum(tried), impacts, personal
    )


def _listed(files: CheckedWorkspace) -> tuple[str, ...]:
    found = [file for folder in ("pipelines", "contracts") for file in files.listed(folder, *YAML)]
    return (*found, *files.listed("schemas", ".avsc"), *files.listed("connectors", *YAML)) if found else ()


def _fixture_remarks(files: CheckedWorkspace, tried: list[int]) -> Iterator[CheckFinding]:
    """Notes in `tried` how many cases each run judged."""
    contracts = {posixpath.normpath(file) for name in files.names() for file, _ in files.pairs(name) if file}
    folders = {"contracts", *filter(None, map(posixpath.dirname, contracts))}
    listed = {
        file for folder in folders if not folder.startswith("/") for file in files.listed(folder, *YAML)
    }
    for file in sorted(filter(is_fixtures, listed)):
        yield from guarded(partial(_failures, files, file, tried), file)
        if not any(is_beside(file, contract) for contract in contracts):
            message, fix = (
                "no pipeline names a contract for these fixtures",
                "name the file after its contract",
            )
            yield CheckFinding(file, 1, "error", "fixture", message, fix)


def _failures(files: CheckedWorkspace, file: str, tried: list[int]) -> Iterator[CheckFinding]:
    fixtures = (document := files.document(file)).parse(FixtureFile)
    for version in (one for stream in files.sound_streams().values() for one in stream.versions):
        if is_beside(file, posixpath.normpath(version.pipeline.contract)):
            tried.append(len(fixtures.cases))
            yield from (
                CheckFinding.of_finding(one, "fixture") for one in failures(document, fixtures, version)
            )


def _ask(
    env: Environment,
    files: CheckedWorkspace,
    base: CheckedWorkspace | None,
    sample: int,
    remarks: list[CheckFinding],
) -> tuple[dict[str, SampleImpact], set[str]]:
    """Adds to `remarks`. Also gives the streams whose change the environment shows to be a high risk."""
    from headrace.catalog.catalog import Catalog
    from headrace.kafka.cluster import Cluster
    from headrace.ops.check.live import impact, live_remarks
    from headrace.schemas.registry import Registry

    catalog, registry, impacts = Catalog(Cluster(env)), Registry(env.registry), {}
    before = base.sound_streams() if base and sample else {}
    risky = set()
    for name, stream in files.sound_streams().items():
        remarks += (live := list(live_remarks(stream, catalog, registry)))
        if any(one.severity == "error" for one in live):
            risky.add(name)
        if sample:
            found = impacts[name] = impact(before.get(name), stream, catalog, registry, sample)
            if found.more:
                risky.add(name)
                message = (
                    f"{found.more:,} more of {found.sampled:,} recent records of {name} would be quarantined"
                )
                fix = "have producers mend them first, or give the rules severity: warning"
                remarks.append(
                    CheckFinding(
                        stream.pipeline.contract, 1, "warning", "sample", message, fix, "", ("producers",)
                    )
                )
    return impacts, risky
