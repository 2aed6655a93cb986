"""The workspace that a change is judged against: a folder, or a git ref."""

import os
import posixpath
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace.contracts.evolution.shapes import KEPT
from headrace.errors import ConfigError
from headrace.ops.check.files import Files

#: A hook gets these from git, and they would make the workspace seem the top of the repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


@contextmanager
def open_base(root: Path, base: str | Path) -> Iterator[Files]:
    """A ref's files are copied to a scratch folder; the repository is only read. Raises ConfigError."""
    is_folder = isinstance(base, Path) or os.path.isdir(base)
    if is_folder and not os.path.isdir(base):
        raise ConfigError(f"there is no folder {base}; give the base as a folder or a git ref")
    if isinstance(base, Path) or (
        is_folder and (Path(base, "pipelines").is_dir() or not _commit(root, base))
    ):
        yield Files(Path(base))
        return
    with TemporaryDirectory(prefix="headrace-base-") as scratch:
        yield _copied(root, base, Path(scratch))


def _copied(root: Path, ref: str, top: Path) -> Files:
    prefix, commit = _git(root, "rev-parse", "--show-prefix"), _commit(root, ref)
    if prefix is None:
        raise ConfigError(
            f"{ref} is no folder, and {root} is in no repository that git can read; give a folder"
        )
    if commit is None and ref != "HEAD":  # HEAD is missing only before the first commit.
        raise ConfigError(_unknown(root, ref))
    folder = os.fsdecode(prefix).rstrip("\n")
    if commit:
        listed = _git(root, "ls-tree", "-rz", "--name-only", commit, "pipelines", "connectors", KEPT) or b""
        _copy(root, commit, top, [folder + os.fsdecode(file) for file in listed.split(b"\0") if file])
        files = Files(top / folder)
        named = {file for name in files.names() for pair in files.pairs(name) for file in pair if file}
        _copy(root, commit, top, [posixpath.join(folder, file) for file in named | files.scripts()])
    return Files(top / folder)


def _commit(root: Path, ref: str) -> str | None:
    found = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    return found.decode().strip() if found and not found.startswith(b"^") else None


def _unknown(root: Path, ref: str) -> str:
    if _git(root, "rev-parse", "--is-shallow-repository") == b"true\n":
        return f"this clone is shallow, and lacks {ref}; fetch it first, or check out with fetch-depth: 0"
    remote = f"; did you mean origin/{ref}?" if _commit(root, f"origin/{ref}") else ""
    return f"{ref!r} is neither a folder nor a git ref{remote or '; correct it, or fetch it first'}"


def _copy(root: Path, commit: str, top: Path, files: Collection[str]) -> None:
    """`files` start at the top of the repository. One that the commit lacks is passed over."""
    paths = [posixpath.normpath(file) for file in files if "\n" not in file]
    paths = [path for path in paths if not path.startswith(("/", "../"))]
    asked = b"".join(os.fsencode(f"{commit}:{path}\n") for path in paths)
    answer = _git(root, "cat-file", "--batch", "--follow-symlinks", given=asked)
    if answer is None:
        raise ConfigError(f"git cannot read the files of {commit}; fetch that commit in full")
    answers = BytesIO(answer)
    for path in paths:
        *kind, size = answers.readline().split()
        content = answers.read(int(size) + 1)[:-1] if size.isdigit() else b""
        if kind[-1] == b"blob":
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            (top / path).write_bytes(content)


def _git(root: Path, *arguments: str, given: bytes = b"") -> bytes | None:
    """None if it fails, or is not installed."""
    variables = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    try:
        done = subprocess.run(["git", *arguments], cwd=root, env=variables, input=given, capture_output=True)
    except (OSError, ValueError):
        return None
    return None if done.returncode else done.stdout
