"""Finding the console of a running worker, and the options of `run` that say where it listens."""

import gc
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from headrace.cli.options import open_catalog, open_running, open_workspace, standard_options
from headrace.cli.output import print_json
from headrace.cli.status import print_status
from headrace.core.errors import Unreachable


@click.command()
@click.option("--viewer", is_flag=True, help="Give a link that can look, and cannot act.")
@standard_options
def console(viewer: bool, env_name: str, as_json: bool) -> None:
    """Print a link to the console of each worker that runs in this folder."""
    from headrace.ops.console.access import ConsoleRole, running_consoles

    open_workspace()
    role: ConsoleRole = "viewer" if viewer else "operator"
    if not (notes := running_consoles(Path.cwd(), env_name)):
        raise Unreachable(f"no console runs here for {env_name}; `headrace run --only console` starts one")
    if as_json:
        found = [
            {"worker": one.worker, "url": one.url, "token": getattr(one.tokens, role), "link": one.link(role)}
            for one in notes
        ]
        return print_json({"role": role, "consoles": found})
    for note in notes:
        click.echo(note.link(role))


def web_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--console` and `--metrics`, which arrive under those names."""
    for name, words in (
        ("metrics", "Serve /metrics, /healthz and /readyz there, with no token."),
        ("console", "Serve the console there. The default is 127.0.0.1:7420, or else a free port."),
    ):
        variable = f"HEADRACE_{name.upper()}"
        option = click.option(
            f"--{name}", metavar="HOST:PORT", envvar=variable, callback=_address, help=words
        )
        command = option(command)
    return command


def announce(link: str) -> None:
    """Only to a terminal: anything else may be a log that is shipped."""
    if sys.stderr.isatty():
        click.echo(f"Open the console: {link}", err=True)


def _address(ctx: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    from headrace.ops.console.access import ListenAddress

    try:
        return ListenAddress.parse(text) if text else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(i?)(B?)|B?)", re.IGNORECASE)


def _size(text: str) -> int:
    """`GB` is a power of ten. `GiB` is a power of two, as are Kubernetes' `Gi` and Java's `g`."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r} is not a size; write one like 768MiB or 2GiB")
    base = 1000 if match[4] and not match[3] else 1024
    return int(float(match[1]) * base ** " KMGT".index((match[2] or " ").upper()))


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
    from headrace.contracts.workspace import Workspace
    from headrace.ops.console.access import WebConfig
    from headrace.ops.status.overview import overview
    from headrace.ops.worker.run import PARTS, run
    from headrace.pipelines.processor.stream_processor import ProcessorTuning

    parts = [part.strip() for part in only.split(",")] if only else None
    if unknown := sorted(set(parts or ()) - set(PARTS)):
        raise click.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(PARTS)}", param_hint="--only")
    click.get_current_context().meta["log_format"] = log_format
    open_running(env_name)
    catalog, stop = open_catalog(env_name), prepare_process(log_format)
    web_config = WebConfig(console or WebConfig.console, metrics, announce)
    folder, tuning = Workspace(Path.cwd()), ProcessorTuning(batch or ProcessorTuning.most_records, memory)
    run(
        folder,
        catalog.cluster.env,
        stop,
        drain=drain,
        only=parts,
        name=name,
        tuning=tuning,
        web_config=web_config,
    )
    if drain and stop.is_set():
        raise click.ClickException("stopped before everything was drained; run it again to go on")
    if drain:
        print_status(overview(open_running(env_name), catalog), as_json)


def prepare_process(log_format: str | None = None) -> threading.Event:
    """Makes this process fit to be a worker. The event is set by the first signal; a second one kills."""
    from headrace.core.logs import start_logging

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
