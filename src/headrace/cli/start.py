"""First steps."""

from pathlib import Path

import click

from headrace.cli.options import json_option, print_json


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@json_option
def init(directory: Path, as_json: bool) -> None:
    """Write a small workspace: a stream of orders, and a file to publish."""
    import shlex

    from headrace.example.files import write_workspace

    files = write_workspace(directory)
    if as_json:
        return print_json({"directory": str(directory), "files": files})
    for file in files:
        click.echo(f"wrote {directory / file}")
    steps = [f"cd {shlex.quote(str(directory))}", "headrace up", "headrace apply"]
    steps += ["headrace publish orders samples/orders.csv", "headrace run --drain"]
    click.echo("\nNext:\n  " + "\n  ".join(steps))
