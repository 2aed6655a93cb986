"""Ending a command's process without tearing the interpreter down."""

import atexit
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def exit_without_teardown() -> Iterator[None]:
    """If the block ends the program, the process ends once the exit handlers registered in it have run.

    Threads may be left inside a request, Arrow or librdkafka, where nothing can stop them. One that
    calls into an interpreter that is being torn down aborts the process, after its work has succeeded.
    """
    status: int | None = None

    @atexit.register
    def end() -> None:
        if status is not None:
            logging.shutdown()
            lost = [not _flushed(stream) for stream in (sys.stdout, sys.stderr)]
            os._exit(status or int(any(lost)))

    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        raise


def _flushed(stream: TextIO | None) -> bool:
    try:
        if stream and not stream.closed:  # None in a process that was started without it.
            stream.flush()
    except OSError:
        return False
    return True
