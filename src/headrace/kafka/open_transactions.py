import time
from collections.abc import Callable, Iterable, Mapping

from headrace.config.settings import Environment
from headrace.kafka import clients
from headrace.kafka.records import Partition

#: How the reason for such a wait begins. Other partitions go on meanwhile.
OPEN_TRANSACTION = "a producer's transaction has been open"

#: Brokers look for transactions that have timed out every 10 s.
_ABORT_SECONDS = 15.0
_DETECT_SECONDS = 1.0


def patience(env: Environment) -> float:
    """The seconds after which Kafka has ended the transaction of any worker that died."""
    return clients.transaction_timeout(env) / 1000 + _ABORT_SECONDS


def describe_open_transaction(partition: Partition, offset: int, seconds: float) -> str:
    return (
        f"{OPEN_TRANSACTION} for over {seconds:g} s, and hides {partition} from offset {offset} "
        f"until it ends; `kafka-transactions describe-producers --topic {partition.topic} "
        f"--partition {partition.number}` names it"
    )


class OpenTransactionDetector:
    """Finds a producer's transaction that stays open, and so hides the records behind it from a consumer.

    A consumer meets a partition's end below the high watermark only at an open transaction.
    """

    def __init__(self, env: Environment) -> None:
        self.reason: str | None = None
        self._limit, self._checked = patience(env), 0.0
        self._ends: dict[Partition, int] = {}
        self._since: dict[tuple[Partition, int], float] = {}

    def observe(
        self, offsets: Mapping[Partition, int], ended: Iterable[Partition], high: Callable[[Partition], int]
    ) -> None:
        """`offsets` are the consumer's positions, and `ended` the partitions whose end it has just met."""
        self._ends |= {p: offsets[p] for p in ended if p in offsets}
        if (now := time.monotonic()) - self._checked < _DETECT_SECONDS:
            return
        self._checked = now
        self._since = {
            (p, end): self._since.get((p, end), now)
            for p, end in self._ends.items()
            if offsets.get(p) == end and ((p, end) in self._since or end < high(p))
        }
        overdue = [place for place, since in self._since.items() if now - since > self._limit]
        self.reason = describe_open_transaction(*min(overdue), self._limit) if overdue else None
