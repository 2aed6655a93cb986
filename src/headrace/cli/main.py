"""The `headrace` command. A command's module is imported only when it is needed."""

import importlib
import json
import sys
from typing import Any

import click

from headrace.errors import HeadraceError, discreet_traceback

#: Each command, and the module of this package that defines it under the same name.
_COMMANDS = {
    "demo": "demo",
    "init": "start",
    "check": "check",
    "contract": "contract",
    "up": "stack",
    "down": "stack",
    "env": "stack",
    "apply": "streams",
    "run": "streams",
    "seek": "streams",
    "pause": "brake",
    "resume": "brake",
    "publish": "records",
    "tail": "records",
    "trace": "trace",
    "nearby": "places",
    "status": "reports",
    "ack": "monitor",
    "quarantine": "quarantine",
    "connector": "connectors",
    "change": "change",
    "override": "override",
    "audit": "audit",
}


class _Headrace(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"headrace.cli.{_COMMANDS[cmd_name]}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HeadraceError as error:
            if ctx.meta.get("json"):
                click.echo(json.dumps({"error": str(error)}))
            click.echo(f"headrace: {error}", err=True)
            sys.exit(error.exit_status)


@click.group(cls=_Headrace, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="headrace")
def main() -> None:
    """A data-contract gate for Kafka. Run commands in a workspace; `headrace init DIR` makes one."""
    sys.excepthook = lambda _, error, __: click.echo(discreet_traceback(error), err=True)
