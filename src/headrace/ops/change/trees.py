"""Between a workspace on disk and the governed tree of text."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.client.workspace import Workspace
from headrace.errors import ConfigError, Finding, InvalidFiles
from headrace.governance.chain import LARGEST
from headrace.governance.events import Files
from headrace.governance.policy import FILE
from headrace.governance.resources import describe, is_entry, keeper


def read_tree(root: Path) -> Files:
    """The policy, pipelines and connectors, with the files that they name and no others."""
    found = [
        f"{folder}/{path.name}" for folder in ("pipelines", "connectors") for path in root.glob(f"{folder}/*")
    ]
    tree = {}
    for entry in sorted(filter(is_entry, [FILE, *found])):
        tree[entry] = _text(root, entry)
        tree |= {path: _text(root, path) for path in describe(entry, tree[entry])[1]}
    resources = {describe(entry, tree[entry])[0] for entry in filter(is_entry, tree)}
    kept = (path.relative_to(root).as_posix() for path in root.glob("schemas/kept/**/*"))
    return tree | {path: _text(root, path) for path in kept if keeper(path) in resources}


def write_tree(tree: Files, root: Path) -> Workspace:
    """Into an empty folder. The fold has seen to it that no path leaves that."""
    for path, text in tree.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text, encoding="utf-8")
    return Workspace(root)


@contextmanager
def checked_out(tree: Files) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        yield write_tree(tree, Path(folder))


def _text(root: Path, path: str) -> str:
    """Line ends and a byte order mark are a checkout's own, and no change."""
    try:
        if (root / path).stat().st_size > LARGEST:
            raise ConfigError(f"{path} is over {LARGEST // 2**20} MiB, the most that a proposal holds")
        return (root / path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidFiles([Finding(path, 1, "not UTF-8 text; save it as UTF-8")]) from None
    except OSError as error:
        advice = "; write one that lists `people` and `rules`" if path == FILE else ""
        raise ConfigError(f"{path}: {error.strerror}{advice}") from None
