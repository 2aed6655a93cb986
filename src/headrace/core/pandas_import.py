"""Keeps pandas out of a process. Arrow loads all of it if it can, only to ask whether a list is a Series."""

import sys
from contextlib import suppress


class NoPandas:
    """An entry for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this command does without pandas", name=name)


def hide_pandas_from_arrow() -> None:
    """Arrow asks only once, and other code can still import pandas. Call it before any thread starts."""
    import pyarrow

    sys.meta_path.insert(0, finder := NoPandas())
    pyarrow.array([0]).to_numpy()
    sys.meta_path.remove(finder)


def show_pandas_to_arrow() -> None:
    """Call it before a user's code runs, which may pass Arrow a Series."""
    import pyarrow

    with suppress(ImportError):
        pyarrow.array([0]).to_pandas()
