"""The process of a ChildJob. It reads its orders from its parent, and ends when that pipe closes."""

import asyncio
import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from headrace.errors import HeadraceError, discreet_traceback
from headrace.ops.logs import start_logging

log = logging.getLogger(__name__)

_GRACE_SECONDS = 3.0


def obey(serve: Callable[..., Coroutine[Any, Any, None]]) -> None:
    """`serve` gets an event that is set once the parent has gone, and then the orders."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and says when to end.
    os.nice(5)
    start_logging(others=logging.CRITICAL)
    orders, orphaned = pickle.load(sys.stdin.buffer), threading.Event()
    threading.Thread(target=_await_parent, args=(orphaned,), daemon=True).start()
    try:
        asyncio.new_event_loop().run_until_complete(serve(orphaned, *orders))
    except HeadraceError as error:
        print(error, flush=True)
        os._exit(error.exit_status)
    except BaseException as error:
        log.error("%s", discreet_traceback(error))
        os._exit(1)
    os._exit(0)


def _await_parent(orphaned: threading.Event) -> None:
    """The pipe closes however the parent ends."""
    sys.stdin.buffer.read()
    orphaned.set()
    threading.Event().wait(_GRACE_SECONDS)
    os._exit(0)
