"""Setting streams up and running them."""

import gc
import re
import resource
import signal
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from headrace.cli.console import announce, web_options
from headrace.cli.context import open_catalog, open_log, open_running, open_workspace
from headrace.cli.options import key_option, print_json, standard_options
from headrace.cli.reports import print_status

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(i?)(B?)|B?)", re.IGNORECASE)


def _size(text: str) -> int:
    """`GB` is a power of ten. `GiB` is a power of two, as are Kubernetes' `Gi` and Java's `g`."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r} is not a size; write one like 768MiB or 2GiB")
    base = 1000 if match[4] and not match[3] else 1024
    return int(float(match[1]) * base ** " KMGT".index((match[2] or " ").upper()))


@click.command()
@click.argument("names", nargs=-1, metavar="[STREAM]...")
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--approved", "running", is_flag=True, help="Take the approved files, and not the folder's.")
@standard_options
def apply(names: tuple[str, ...], dry_run: bool, running: bool, env_name: str, as_json: bool) -> None:
    """Create topics and register schemas. Safe to repeat."""
    from headrace.ops.apply import apply

    if running:
        open_log(env_name).governed()
    workspace = open_running(env_name, *names) if running else open_workspace(*names)
    report = apply(workspace, open_catalog(env_name).cluster.env, names, dry_run=dry_run)
    if as_json:
        return print_json(
            {"dry_run": dry_run, "streams": {name: asdict(one) for name, one in report.items()}}
        )
    for name, applied in report.items():
        for change in applied.changes:
            click.echo(f"{name}: {'would ' if dry_run else ''}{change}")
        if not applied.changes:
            click.echo(f"{name}: up to date")
        if applied.personal is not None:
            click.echo(f"{name}: personal fields: {', '.join(applied.personal) or 'none'}")
        for note in applied.notes:
            click.echo(f"{name}: note: {note}")


@click.command()
@click.option("--drain", is_flag=True, help="Exit once all that is there has an outcome.")
@click.option(
    "--only",
    metavar="PARTS",
    help="Run only these parts, separated by commas: gate, connectors, joins, monitor, console.",
)
@click.option(
    "--name", envvar="HEADRACE_WORKER", help="This worker's name, where the host's name does not last."
)
@click.option(
    "--batch",
    type=click.IntRange(1),
    envvar="HEADRACE_BATCH",
    help="The most records in one transaction. The default is 40,000.",
)
@click.option(
    "--memory",
    metavar="SIZE",
    type=_size,
    default="1GiB",
    envvar="HEADRACE_MEMORY",
    help="The memory that this worker keeps to, with its monitor: 768MiB, 2GiB. The default is 1GiB.",
)
@web_options
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    envvar="HEADRACE_LOG_FORMAT",
    help="The default is text.",
)
@standard_options
def run(
    drain: bool,
    only: str | None,
    name: str | None,
    batch: int | None,
    memory: int,
    console: Any,
    metrics: Any,
    log_format: str | None,
    env_name: str,
    as_json: bool,
) -> None:
    """Run gates, connectors, joins, monitor and console until stopped. Start it again to scale out."""
    from headrace.client.workspace import Workspace
    from headrace.ops.console.doors import Doors
    from headrace.ops.overview import overview
    from headrace.ops.run import PARTS, run
    from headrace.pipelines.engine.loop import Tuning

    parts = [part.strip() for part in only.split(",")] if only else None
    if unknown := sorted(set(parts or ()) - set(PARTS)):
        raise click.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(PARTS)}", param_hint="--only")
    click.get_current_context().meta["log_format"] = log_format
    open_running(env_name)
    catalog, stop = open_catalog(env_name), prepare_process(log_format)
    doors = Doors(console or Doors.console, metrics, announce)
    folder, tuning = Workspace(Path.cwd()), Tuning(batch or Tuning.most_records, memory)
    run(folder, catalog.cluster.env, stop, drain=drain, only=parts, name=name, tuning=tuning, doors=doors)
    if drain and stop.is_set():
        raise click.ClickException("stopped before everything was drained; run it again to go on")
    if drain:
        print_status(overview(open_running(env_name), catalog), as_json)


@click.command()
@click.argument("name", metavar="STREAM")
@click.argument("to", metavar="earliest|latest|TIME|OFFSET|past-gap")
@click.option("--partition", type=click.IntRange(0), help="Move this raw partition alone.")
@click.option("--reason", default="", help="Why; kept with the move.")
@key_option(required=False)
@standard_options
def seek(
    name: str, to: str, partition: int | None, reason: str, signer: Any, env_name: str, as_json: bool
) -> None:
    """Move where a stream reads its raw topic, and record the move.

    Records that are skipped get no outcome. Records that are read again are received and judged again,
    but for those that were erased from quarantine.
    """
    from headrace.client.manifest import OLDEST
    from headrace.ops.quarantine.unlisted import prepare_seek
    from headrace.ops.seek import seek

    workspace, catalog = open_running(env_name, name), open_catalog(env_name)
    prepare_seek(workspace, catalog, name, to)
    move = seek(catalog, name, to, partition=partition, reason=reason, signer=signer)
    places = {f"{topic}:{number}": "earliest" if at == OLDEST else at for topic, number, at in move.places}
    if as_json:
        return print_json({"stream": name, "by": move.by, "reason": move.reason, "offsets": places})
    for where, offset in places.items():
        click.echo(f"{where} reads on from {offset}")


def prepare_process(log_format: str | None = None) -> threading.Event:
    """Makes this process fit to be a worker. The event is set by the first signal; a second one kills."""
    from headrace.ops.logs import start_logging

    stop = threading.Event()

    def stopping(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stopping)
    start_logging(log_format)
    # Every generation of every partition's state holds some files open.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if most == resource.RLIM_INFINITY else most, most))
    # A batch is a hundred thousand short-lived tuples, which the collector would walk again and again.
    gc.freeze()
    gc.set_threshold(500_000)
    return stop
