"""Headrace on input that is harder, beside itself on the usual."""

from functools import partial

from benchmarks.gate.contenders import headrace
from benchmarks.gate.orders import Mix
from benchmarks.gate.race import Contender, race

_headrace = partial(Contender, prepare=headrace, records=1_500_000, warm_up=0.5)

CONTENDERS = {
    "headrace": _headrace("Clean input"),
    "violations": _headrace("10% rule violations", mix=Mix(broken_one_in=10)),
    "undecodable": _headrace("1% undecodable", mix=Mix(undecodable=True)),
    "unkeyed": _headrace("Unkeyed producers", mix=Mix(keyed=False), warm_up=0.05),
}
TARGETS = {("violations", "headrace"): 0.7, ("undecodable", "headrace"): 0.4, ("unkeyed", "headrace"): 0.55}

run = partial(race, contenders=CONTENDERS, targets=TARGETS)
