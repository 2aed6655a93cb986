"""The demo, on a stack of its own in a scratch folder."""

import logging
import signal
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import click

from headrace.cli.options import json_option, print_json


@click.command()
@click.option("--no-wait", is_flag=True, help="Stop everything and exit at the end.")
@json_option
def demo(no_wait: bool, as_json: bool) -> None:
    """Start everything in a scratch folder, and show where good, bad and repeated orders go."""
    from headrace.cli.story import Story, heading
    from headrace.example.files import write_workspace
    from headrace.example.partner import serve_partner
    from headrace.local.stack import Stack

    # The story says in its own words what the log would.
    logging.getLogger("headrace").addHandler(logging.NullHandler())
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="headrace-demo-") as directory,
        serve_partner(root := Path(directory)) as partner,
    ):
        write_workspace(root)
        stack = Stack(root)
        try:
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                heading("Starting Kafka, Redis and a schema registry")
                story = Story(root, stack.up())
                books = story.tell(partner.faults)
            if as_json:
                print_json(books)
            if not no_wait:
                story.linger()
            else:
                click.echo("\nWithout --no-wait, the demo goes on to serve the console.", err=True)
        finally:
            stack.down()
