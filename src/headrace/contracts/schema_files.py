"""The files of a workspace that a schema may import."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from headrace.config.documents import read_text


class SchemaFiles(Mapping[str, str]):
    """Texts by normalised path from the root. It has no file that is hidden or outside the workspace."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def __getitem__(self, path: str) -> str:
        if any(not part or part.startswith(".") for part in path.split("/")) or not path.isprintable():
            raise KeyError(path)
        try:
            return read_text(self._root / path, path)
        except OSError:
            raise KeyError(path) from None

    def __iter__(self) -> Iterator[str]:
        """Only those under `schemas`, without the kept ones."""
        paths = (one.relative_to(self._root).as_posix() for one in self._root.glob("schemas/**/*.*"))
        return (one for one in sorted(paths) if not one.startswith("schemas/kept/") and "/." not in one)

    def __len__(self) -> int:
        return sum(1 for _ in self)
