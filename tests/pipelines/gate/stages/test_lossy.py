"""Which values count as changed when a record has been converted there and back."""

import math

from headrace.pipelines.gate.stages.convert import _differing
from headrace.schemas.model.columns import build
from tests.schemas.wire import array, parse, record


def test_a_nan_is_no_loss_and_the_sign_of_a_zero_counts_only_beside_one():
    node = parse(record(v=array("double"))).root.at("v")
    was, now = ([[math.nan, 0.0], [math.nan, zero], [1.0, zero]] for zero in (-0.0, 0.0))
    assert _differing(node, build(node, was), build(node, now)).tolist() == [False, True, False]
