"""The fuzz targets without the fuzzer."""

from random import Random

import pytest

from fuzz.found import FOUND
from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_takes_its_seeds_and_answers_damaged_ones_with_a_result_or_a_refusal(name):
    target, random = TARGETS[name], Random(0)
    seeds = target.seeds()
    mutate = target.mutation(seeds) if target.mutation else lambda seed, _: seed + b"\xff"
    damaged = [mutate(random.choice(seeds), random) for _ in range(10)]
    assert sum(map(target.accepts, seeds)) > 0
    assert False in set(map(target.accepts, [*damaged, seeds[0][:3]]))


@pytest.mark.parametrize(("name", "data"), [(name, data) for name in FOUND for data in FOUND[name]])
def test_what_fuzzing_found_is_refused(name, data):
    assert not TARGETS[name].accepts(data)


def test_a_schema_whose_alias_is_not_unicode_can_be_used():
    field = rb'{"name": "s", "type": "string", "aliases": ["\ud800"]}'
    assert TARGETS["schema"].accepts(b'{"type": "record", "name": "Order", "fields": [%b]}' % field)
