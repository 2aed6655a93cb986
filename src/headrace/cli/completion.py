"""Shell completion. It reads names from the workspace's files, loads no model and asks no service."""

import re
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import CompletionItem, get_completion_class

#: A shell puts what it is offered on the command line unquoted.
_PLAIN = re.compile(r"\w[\w.-]*")
_JOIN = re.compile(r"""^["']?join["']?\s*:""", re.MULTILINE)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands and names in a shell.

    \b
    bash, in ~/.bashrc:    eval "$(headrace completion bash)"
    zsh, after compinit:   eval "$(headrace completion zsh)"
    fish, in config.fish:  headrace completion fish | source
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(ctx.find_root().command, {}, "headrace", "_HEADRACE_COMPLETE").source())


def offer_names(command: click.Command) -> None:
    """Goes by what the usage line calls a parameter, so a new command needs nothing of its own."""
    for parameter in command.params:
        shown = parameter.metavar or parameter.human_readable_name
        if names := _environments if "--env" in parameter.opts else _NAMES.get(shown):
            parameter.type = _CompletedName(names)
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        offer_names(inner)


class _CompletedName(click.types.StringParamType):
    def __init__(self, names: Callable[[], Iterable[str]]) -> None:
        self._names = names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        given = ctx.params.get(param.name or "") if param.nargs == -1 else ()
        names = sorted(set(self._names()) - set(given or ()))
        return [CompletionItem(one) for one in names if one.startswith(incomplete) and _PLAIN.fullmatch(one)]


def _environments() -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        return ["local", *map(str, tomllib.loads(_text(Path("headrace.toml"))).get("env", ()))]
    return ["local"]


def _files(folder: str) -> list[Path]:
    return [path for path in Path(folder).glob("*") if path.suffix.lower() in (".yaml", ".yml")]


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _connectors() -> list[str]:
    return [path.stem for path in _files("connectors")]


_NAMES: dict[str, Callable[[], list[str]]] = {
    "STREAM": lambda: [path.stem for path in _files("pipelines") if not _JOIN.search(_text(path))],
    "[STREAM]...": lambda: [path.stem for path in _files("pipelines")],
    "CONNECTOR": _connectors,
    "[CONNECTOR]...": _connectors,
}
