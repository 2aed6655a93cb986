"""`python -m chaos.sabotage BREAKAGES ARGUMENTS`: the `headrace` command, broken on purpose."""

import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


def _rewrite(topic: str, change: Callable[[list[Any]], list[Any]]) -> None:
    """Changes every fifth batch that is written to the topic."""
    from headrace.kafka.transactions import TransactionalProducer

    write, batches = TransactionalProducer.write, itertools.count()

    def broken(writer: TransactionalProducer, name: str, records: Iterable[Any]) -> None:
        outputs = list(records)
        write(
            writer, name, change(outputs) if name == topic and outputs and next(batches) % 5 == 0 else outputs
        )

    TransactionalProducer.write = broken


def _ignore_the_journal() -> None:
    """Shows only once a slot has moved, or a worker has died."""
    from headrace.pipelines.state.store import StateStore

    catch_up_from = StateStore.catch_up_from
    StateStore.catch_up_from = lambda store, journal: max(catch_up_from(store, journal), journal.stop)


def _skip_the_limit() -> None:
    from headrace.pipelines.gate.stages import rate_limit

    rate_limit.BatchQuota.charge = lambda *arguments: True


def _miscount() -> None:
    from headrace.catalog.ledger import LedgerTotals

    plus = LedgerTotals.plus

    def broken(totals: LedgerTotals, tally: Any) -> LedgerTotals:
        tally.counts["duplicates"] = 0
        return plus(totals, tally)

    LedgerTotals.plus = broken


def _skip_an_item() -> None:
    from headrace.connectors.runtime.cursor_store import CursorWriter

    commit = CursorWriter.commit
    CursorWriter.commit = lambda writer, saved, records=(): commit(writer, saved, list(records)[1:])


class Breakage(NamedTuple):
    apply: Callable[[], None]
    #: The kind of finding that the checker must then make.
    shows_as: str


BREAKAGES = {
    "lose": Breakage(lambda: _rewrite("orders.validated", lambda records: records[1:]), "lost"),
    "double": Breakage(
        lambda: _rewrite("orders.quarantine", lambda records: [*records, records[0]]), "doubled"
    ),
    "reorder": Breakage(lambda: _rewrite("orders.validated", lambda records: records[::-1]), "reordered"),
    "forget": Breakage(_ignore_the_journal, "misjudged"),
    "unlimited": Breakage(_skip_the_limit, "limit"),
    "miscount": Breakage(_miscount, "ledger"),
    "unpair": Breakage(lambda: _rewrite("near.matches", lambda records: records[1:]), "pairs"),
    "skip": Breakage(_skip_an_item, "connector"),
}

if __name__ == "__main__":
    from headrace.cli.main import main

    for name in sys.argv.pop(1).split(","):
        BREAKAGES[name].apply()
    main()
