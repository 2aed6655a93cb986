"""Datasette and Django REST framework on loopback, serving a week of earthquakes."""

import json
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
EARTHQUAKES = ROOT.parent / "shared/data/usgs_earthquakes_2018_week.geojson"
COLUMNS = ("id", "time", "updated", "mag", "place", "longitude", "latitude", "depth")


@dataclass(frozen=True)
class QuakeApi:
    #: The text of a connector's file, for the stream `quakes`.
    yaml: str
    #: What the API serves, with the keys in COLUMNS.
    rows: list


def quake_rows():
    """The real file where there is one, else 230 made-up rows."""
    if not EARTHQUAKES.exists():
        values = [
            (f"35E{n}", 1000 * (n // 7), 1000 * n, n / 10, None, n - 115.5, 1.25, 7.5) for n in range(230)
        ]
    else:
        values = [
            (
                each["id"],
                *(each["properties"][name] for name in COLUMNS[1:5]),
                *each["geometry"]["coordinates"],
            )
            for each in json.loads(EARTHQUAKES.read_bytes())["features"]
        ]
    return [dict(zip(COLUMNS, row, strict=True)) for row in values]


def write_database(path, rows):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "create table quakes (id text primary key, time integer, updated integer, mag real, place text,"
            " longitude real, latitude real, depth real)"
        )
        database.executemany(f"insert into quakes values (:{', :'.join(COLUMNS)})", rows)


def datasette(database):
    return _served(lambda port: ["-m", "datasette", "serve", database, "-h", "127.0.0.1", "-p", port])


def django(database):
    return _served(lambda port: ["-m", "tests.connectors.django_site", database, port])


@contextmanager
def _served(arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *map(str, arguments(port))]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            _wait_for(url := f"http://127.0.0.1:{port}", process)
            yield url
        finally:
            process.kill()


def _wait_for(url, process):
    while process.poll() is None:
        try:
            httpx.get(url, timeout=60)
        except httpx.ConnectError:
            time.sleep(0.1)
        else:
            return
    raise RuntimeError(f"{process.args} ended with status {process.returncode}")
