"""Headrace beside its peers, on Avro."""

from functools import partial

from benchmarks.gate import contenders
from benchmarks.gate.race import Contender, race

CONTENDERS = {
    "copy": Contender("Transactional copy, no work", contenders.copy, 1_500_000, warm_up=0.2),
    "headrace": Contender("Headrace", contenders.headrace, 3_000_000, warm_up=0.5),
    "streams": Contender("Kafka Streams 4.2", contenders.kafka_streams, 1_500_000, warm_up=0.5),
    "flink": Contender("Flink 2.2", contenders.flink, 1_500_000, warm_up=0.5),
    "guarded": Contender(
        "Headrace with a rate limit and transitions", contenders.guarded, 1_500_000, warm_up=0.5
    ),
    "quix": Contender("Quix Streams 3.28", contenders.quix, 320_000),
    "faust": Contender("Faust 0.15", contenders.faust, 40_000),
}
TARGETS = {
    ("headrace", "streams"): 3.0,
    ("headrace", "flink"): 2.0,
    ("headrace", "quix"): 5.0,
    ("guarded", "headrace"): 0.5,
}

run = partial(race, contenders=CONTENDERS, targets=TARGETS)
