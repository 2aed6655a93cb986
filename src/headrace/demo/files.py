"""The example workspace's files. They are the repository's own, and a wheel carries a copy."""

from pathlib import Path

from headrace.core.errors import ConfigError

_FOLDERS = ("contracts", "schemas", "pipelines", "samples")


def write_workspace(directory: Path) -> list[str]:
    """Gives the files' names. Overwrites nothing."""
    here = Path(__file__).parent
    source = here / "workspace" if (here / "workspace").is_dir() else here.parents[2]
    files = [
        f"{folder}/{path.name}" for folder in _FOLDERS for path in sorted((source / folder).glob("[!.]*"))
    ]
    if taken := [file for file in files if (directory / file).exists()]:
        raise ConfigError(f"{directory / taken[0]} exists already; choose another directory")
    try:
        for file in files:
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            (directory / file).write_bytes((source / file).read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
    return files
