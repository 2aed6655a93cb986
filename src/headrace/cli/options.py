"""The options that every command takes.

The workspace and environment that a command runs in. Imports wait until a command needs them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headrace.core.errors import Unreachable

if TYPE_CHECKING:
    from headrace.catalog.catalog import Catalog
    from headrace.contracts.stream import Stream
    from headrace.contracts.workspace import Workspace
    from headrace.governance.audit_log import AuditLog
    from headrace.ops.records.display import RecordDisplay


def _remember_json(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta["json"] = value
    return value


json_option = click.option("--json", "as_json", is_flag=True, callback=_remember_json, help="Print JSON.")
env_option = click.option(
    "--env",
    "env_name",
    metavar="NAME",
    default="local",
    envvar="HEADRACE_ENV",
    help="An environment of headrace.toml. The default is the local stack.",
)
version_option = click.option(
    "--version",
    type=int,
    metavar="MAJOR",
    help="Of two versions at once, this one. The default is the newer.",
)


def standard_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--env` and `--json`, which arrive as `env_name` and `as_json`."""
    return env_option(json_option(command))


def reveal_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--reveal` and `--reason`, which arrive as `reveal` and `reason`."""
    flag = click.option("--reveal", is_flag=True, help="Show personal data. This is recorded in the audit.")
    return flag(click.option("--reason", default="", help="Why you need to see it.")(command))


def key_option(*, required: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds `--key`, which arrives as `signer`."""

    def signer(ctx: click.Context, _: click.Parameter, file: Path | None) -> object:
        from headrace.governance.signatures import Signer

        return file and Signer(file)

    return click.option(
        "--key",
        "signer",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        required=required,
        envvar="HEADRACE_KEY",
        callback=signer,
        help="Your SSH key: the private file, or the public one if an agent holds it.",
    )


def file_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options of FileOptions, which arrive under its names."""
    options = [
        click.option(
            "--format", metavar="csv|json|jsonl", help="Where the file's name and start do not say."
        ),
        click.option("--separator", metavar="CHAR", help="One character, or `tab`."),
        click.option("--encoding", metavar="NAME", help="Such as cp1252 or utf-16. The default is UTF-8."),
        click.option("--dates", metavar="dmy|mdy|ymd|serial", help="How to read dates such as 01/02/2024."),
        click.option("--decimal", metavar=".|,", help="The decimal mark in numbers such as 1.234."),
        click.option("--items", metavar="PATH", help="Where the list of records is in a JSON document."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def open_workspace(*names: str) -> "Workspace":
    """Raises ConfigError unless this is a workspace, and has the streams or joins that are named."""
    from headrace.contracts.workspace import Workspace

    return _having(Workspace(Path.cwd()), names)


def open_running(env_name: str, *names: str) -> "Workspace":
    """As `open_workspace`; but of a governed environment, the approved files and not the folder's."""
    from headrace.contracts.workspace import Workspace
    from headrace.governance.approved import running_workspace

    folder = Workspace(Path.cwd())
    try:
        return _having(running_workspace(open_log(env_name), folder), names)
    except Unreachable:
        if (folder.root / "pipelines").exists() or not (folder.root / "headrace.toml").exists():
            _having(folder, names)  # The wrong folder, or a wrong name, is the better answer.
        raise


def _having(workspace: "Workspace", names: tuple[str, ...]) -> "Workspace":
    for name in names or workspace.names():
        workspace.pipeline_file(name)
    return workspace


def open_catalog(env_name: str) -> "Catalog":
    from headrace.catalog.catalog import Catalog
    from headrace.config.settings import load_environment
    from headrace.kafka.cluster import Cluster

    return Catalog(Cluster(load_environment(Path.cwd(), env_name)))


def open_log(env_name: str) -> "AuditLog":
    from headrace.governance.audit_log import AuditLog

    return AuditLog(open_catalog(env_name).cluster)


def open_display(stream: "Stream", env_name: str, command: str, reveal: bool, reason: str) -> "RecordDisplay":
    """For a command with `reveal_options`. A reveal is in the audit before this returns."""
    from headrace.ops.records import display

    if reveal:
        return display.reveal(open_catalog(env_name).cluster, stream, command, reason)
    return display.RecordDisplay(stream)
