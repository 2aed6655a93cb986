"""Looking into the records that were refused, and dealing with them."""

from pathlib import Path

import click

from headrace.cli.options import standard_options
from headrace.cli.quarantine_output import Meter, print_done, print_quarantine, print_record, print_rehearsal
from headrace.cli.quarantine_selection import CLASSES, Request, open_quarantine, selecting


@click.group()
def quarantine() -> None:
    """Look into the records that were refused, repair them and replay them."""


@quarantine.command("list")
@click.argument("name", metavar="STREAM")
@standard_options
def list_(name: str, env_name: str, as_json: bool) -> None:
    """Group open records by contract, rule, field and producer."""
    from headrace.ops.quarantine.listing import list_quarantine

    print_quarantine(list_quarantine(open_quarantine(name, env_name)), as_json)


@quarantine.command()
@selecting
def show(request: Request) -> None:
    """Print the oldest of the chosen records, decoded, with its evidence."""
    from headrace.ops.quarantine.showing import show_record

    print_record(show_record(request.chooser("show", or_all=True)), request.as_json)


@quarantine.command()
@selecting
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(request: Request, file: Path) -> None:
    """Write the chosen records to a new file, to edit and give to `replay --file`."""
    from headrace.ops.quarantine.files import export_records

    print_done({"exported": export_records(request.chooser("export"), file)}, request)


@quarantine.command()
@selecting
@click.option("--set", "sets", multiple=True, metavar="FIELD=EXPRESSION", help="Repair a field with SQL.")
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An export, as you edited it.",
)
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="At most this many records a second.")
@click.option("--dry-run", is_flag=True, help="Say what would pass, and change nothing.")
def replay(
    request: Request, sets: tuple[str, ...], file: Path | None, rate: float | None, dry_run: bool
) -> None:
    """Have the gate judge the chosen records again, in their original order."""
    from headrace.ops.quarantine.files import EditedFile
    from headrace.ops.quarantine.repairs import Assignments
    from headrace.ops.quarantine.replay import rehearse_replay, replay_records

    if sets and file:
        raise click.UsageError("give --set or --file, not both")
    chooser = request.chooser("replay", or_all=file is not None)
    repair = EditedFile(file, chooser) if file else Assignments(sets, chooser) if sets else None
    if dry_run:
        return print_rehearsal(rehearse_replay(chooser, repair), request.as_json)
    print_done(replay_records(chooser, repair, rate=rate, reason=request.reason, progress=Meter()), request)


@quarantine.command()
@selecting
def discard(request: Request) -> None:
    """Close the chosen records without replaying them. Needs --reason."""
    from headrace.ops.quarantine.closing import discard_records

    print_done(discard_records(request.chooser("discard"), request.reason, Meter()), request)


@quarantine.command()
@selecting
@click.option("--as", "kind", required=True, type=click.Choice(CLASSES), help="What they are.")
def classify(request: Request, kind: str) -> None:
    """Class the chosen records. They stay open."""
    from headrace.ops.quarantine.closing import classify_records

    print_done(classify_records(request.chooser("classify"), kind, request.reason, Meter()), request)


@quarantine.command()
@selecting
def erase(request: Request) -> None:
    """Remove the chosen records, open or closed, from the quarantine topic for good. Needs --reason."""
    from headrace.ops.quarantine.erasing import erase_records

    print_done(erase_records(request.chooser("erase"), request.reason), request)
