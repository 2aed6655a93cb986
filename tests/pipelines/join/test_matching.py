import math
import random
from datetime import datetime

import numpy as np
import polars as pl
import pygeohash
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.contracts.workspace import Workspace
from headrace.core.clock import show_time
from headrace.core.errors import ConfigError
from headrace.pipelines.join import window_store
from headrace.pipelines.join.index import GeoGrid
from headrace.pipelines.join.points import POINT
from headrace.pipelines.join.repartition import route
from headrace.schemas.avro.format import AVRO
from tests.events import avro, write_stream
from tests.pipelines.join.driver import PLACED, JoinDriver, brute_force, metres, spot, write_join
from tests.schemas.wire import parse

#: The equator, Greenwich, the antimeridian, both poles, high latitudes, and corners of cells of every size.
CENTRES = [
    (0, 0),
    (0, 180),
    (51.48, 0),
    (-17, -180),
    (90, 0),
    (-90, 77),
    (89.99, 179),
    (83, -45),
    (45, 90),
    (-67.5, 22.5),
]


def around(centre, distance, bearing):
    """The position at a distance and bearing from another."""
    lat, lon, angle = math.radians(centre[0]), math.radians(centre[1]), distance / 6_371_008.8
    up = np.array([math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat)])
    east = np.array([-math.sin(lon), math.cos(lon), 0])
    x, y, z = up * math.cos(angle) + (
        np.cross(up, east) * math.cos(bearing) + east * math.sin(bearing)
    ) * math.sin(angle)
    return {"lat": math.degrees(math.atan2(z, math.hypot(x, y))), "lon": math.degrees(math.atan2(y, x))}


def test_the_join_equals_brute_force_anywhere_on_earth_in_any_order(tmp_path):
    driver = JoinDriver(tmp_path, grace="1d")

    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(
        st.sampled_from(CENTRES),
        st.floats(1, math.log10(500_000)),
        st.sampled_from([1, 3, 16]),
        st.integers(0, 2**32),
    )
    def check(centre, magnitude, slots, seed):
        radius, chance = 10**magnitude, random.Random(seed)
        driver.clear(radius=radius, within=1_000, partitions=slots)
        lefts, rights = (
            [spot("centre", 0, *map(float, centre))]
            + [
                spot(
                    n,
                    chance.randrange(-4, 5) * 500,
                    **around(centre, chance.uniform(0, 2.5 * radius), chance.uniform(0, 7)),
                )
                for n in range(30)
            ]
            for _ in range(2)
        )
        driver.send("orders", lefts).send("drivers", rights)
        while driver.waiting:
            if chance.random() < 0.1:
                driver.restart()
            queues = chance.sample(driver.waiting, chance.randint(1, len(driver.waiting)))
            driver.step(queues, most=chance.choice([3, 100]), commit=chance.random() < 0.9)
        assert driver.pairs == brute_force(lefts, rights, radius, 1_000)

    check()


def test_a_match_has_both_records_and_their_distance(tmp_path):
    order, driver = spot("o", 1_000, 51.48, -0.0001, note="pizza"), spot("d", 2_000, 51.48, 0.0001)
    (match,) = JoinDriver(tmp_path).send("drivers", [driver]).drain().send("orders", [order]).drain().matches
    assert (match["left"]["note"], match["right"]["id"]) == ("pizza", "d")
    assert match["distance_m"] == pytest.approx(metres(order, driver), abs=1e-6)
    assert round(match["distance_m"]) == 14


def test_the_grid_is_that_of_geohash():
    grid, lats, lons = GeoGrid(12, 0), np.array([57.64911, -33.9, 90.0]), np.array([10.40744, -70.7, -180.0])
    for lat, lon, row, column in zip(lats, lons, grid.row(lats), grid.column(lons), strict=True):
        size = 180 / 2**12
        centre = pygeohash.decode_exactly(pygeohash.encode(float(lat), float(lon), 5))[:2]
        assert centre == pytest.approx(((row + 0.5) * size - 90, (column + 0.5) * size - 180))


def test_where_a_cell_is_kept_never_changes():
    points = np.array([(1, 0, 52.5, 13.4, 0), (1, 0, 40.7, -74.0, 0), (1, 0, -33.9, 151.2, 0)], POINT)
    assert route(points, GeoGrid.for_radius(500), 64).argmax(axis=1).tolist() == [6, 27, 61]


def test_a_stream_joined_with_itself_gives_each_pair_once_and_no_record_with_itself(tmp_path):
    driver = JoinDriver(tmp_path, right="orders").send("orders", [spot(n) for n in range(5)]).drain(most=1)
    assert sorted(map(sorted, driver.pairs)) == [[str(a), str(b)] for a in range(5) for b in range(a + 1, 5)]


def test_many_near_records_are_joined_over_several_transactions_each_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(window_store, "MOST_CANDIDATES", 500)
    monkeypatch.setattr(window_store, "MOST_POINTS", 25)
    crowd = [spot(n) for n in range(60)]
    driver, sizes = JoinDriver(tmp_path).send("orders", crowd).send("drivers", crowd), []
    while driver.waiting:
        driver.restart()
        driver.step(driver.waiting)
        sizes.append(driver.counts["matches"] - sum(sizes))
    assert max(sizes) <= 500
    assert driver.pairs == brute_force(crowd, crowd, 500, 0)


def test_what_has_no_time_or_place_is_left_out_and_what_cannot_be_joined_is_kept(tmp_path):
    strays = [spot(1, None), spot(2, lat=None), None, b"rubbish", spot(3, note="x" * 4_000_000)]
    driver = JoinDriver(tmp_path).send("orders", strays, partition=0).send("drivers", [spot("d")]).drain()
    assert driver.pairs == []
    assert [(value, dict(headers)["headrace.reason"]) for value, *_, headers in driver.outputs["late"]] == [
        (b"rubbish", b"unreadable"),
        (None, b"size"),
    ]
    assert [driver.counts[count] for count in ("received", "joined", "set_aside")] == [6, 1, 2]


def test_a_record_of_another_schema_version_is_joined_as_the_pipelines(tmp_path):
    driver = JoinDriver(tmp_path)
    newer = {**PLACED, "fields": [{"name": "first", "type": "string"}, *reversed(PLACED["fields"])]}
    driver.schemas[2] = parse(newer)
    driver.send("orders", [avro(spot("o", first="x", note="kept"), 2, newer)]).send("drivers", [spot("d")])
    assert [match["left"]["note"] for match in driver.drain().matches] == ["kept"]


def test_both_sides_may_use_the_same_names_for_other_types():
    def side(symbol):
        kind = {"type": "enum", "name": "Kind", "namespace": "", "symbols": [symbol]}
        link = {
            "type": "record",
            "name": "Link",
            "fields": [{"name": "to", "type": ["null", "Link", "a.Event"]}],
        }
        fields = [{"name": "kind", "type": kind}, {"name": "links", "type": {"type": "array", "items": link}}]
        return parse({"type": "record", "name": "a.Event", "fields": fields})

    left, right, _ = AVRO.pair_schema("9-to-5", side("A"), side("B")).root.fields
    assert [one.type.fields[0].type.symbols for one in (left, right)] == [("A",), ("B",)]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"right": "driver"}, "did you mean drivers"),
        ({"right": "plain"}, "set `eventTime` for plain"),
        ({"radius": "5 furlongs"}, "not a distance"),
        ({"radius": "9000km"}, "at most 2000km"),
        ({"within": "2"}, "not a length of time"),
    ],
)
def test_a_fault_in_a_join_is_reported_by_file_and_line(tmp_path, change, complaint):
    write_join(tmp_path, **change)
    write_stream(tmp_path, "plain")
    with pytest.raises(ConfigError, match=f"pipelines/near.yaml:1: .*{complaint}"):
        Workspace(tmp_path).joins()


def test_a_local_event_time_is_in_its_fields_zone(tmp_path):
    local = {"name": "time", "type": {"type": "long", "logicalType": "local-timestamp-millis"}}
    write_stream(
        tmp_path, pipeline="eventTime: time", schema={**PLACED, "fields": [*PLACED["fields"][:-1], local]}
    )
    contract = tmp_path / "contracts/events.odcs.yaml"
    options = "logicalTypeOptions: {defaultTimezone: America/New_York}"
    zoned = f"      - {{name: time, logicalType: timestamp, {options}}}"
    contract.write_text(contract.read_text().replace("    quality:", f"{zoned}\n    quality:"))
    times = {"2024-01-01T12:00": "17:00", "2024-03-10T02:30": "07:30", "2024-11-03T01:30": "05:30"}
    frame = pl.DataFrame({"time": [*map(datetime.fromisoformat, times), datetime.min, datetime.max]})
    instants = frame.select(Workspace(tmp_path).stream("events").event_ms).to_series()
    assert [show_time(time)[11:16] for time in instants[:3]] == list(times.values())
