"""The same job on JSON: what is accepted leaves as Avro."""

from functools import partial

from benchmarks.gate import contenders
from benchmarks.gate.orders import Mix
from benchmarks.gate.race import Contender, race

CONTENDERS = {
    "headrace": Contender("Headrace", contenders.headrace, 1_200_000, Mix(json=True), warm_up=0.5),
    "quix": Contender("Quix Streams 3.28", contenders.quix, 320_000, Mix(json=True)),
}

run = partial(race, contenders=CONTENDERS, targets={("headrace", "quix"): 2.0})
