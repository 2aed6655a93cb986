"""An operator who replays from quarantine while the faults go on."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from chaos.site import Site
from chaos.waiting import within

_REPLAY = ("quarantine", "replay", "orders")
_MEND = ("--set", "amount=ABS(amount)")
_PAUSE = 25


def keep_replaying(site: Site, calm: threading.Event) -> None:
    """By turns: the same repair from two terminals at once, and records that are bound to fail again."""
    turns = [("--rule", "minimum", *_MEND)] * 2, [("--rule", "enum", "--since", "1m")]
    for commands in itertools.cycle(turns):
        if within(_PAUSE, calm.is_set):
            return
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda choice: site.insist(*_REPLAY, *choice), commands))


def replay_the_rest(site: Site) -> None:
    """All that can be mended, or that the looser contract takes. What a rollback owes is left to it."""
    site.insist(*_REPLAY, "--where", "amount < 0 OR weight > 100", *_MEND)
