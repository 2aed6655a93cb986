"""Questions about where records are."""

from datetime import timedelta

import click

from headrace.cli.context import open_catalog, open_display, open_running
from headrace.cli.options import print_json, reveal_options, standard_options
from headrace.cli.tables import printable_json


def _metres(text: str) -> float:
    from headrace.places import parse_distance

    return parse_distance(text)


def age_or_time(text: str) -> timedelta | int:
    from headrace.clock import parse_time
    from headrace.durations import parse_duration

    return max(0, parse_time(text)) if "-" in text else parse_duration(text)


@click.command()
@click.argument("name", metavar="STREAM")
@click.option("--lat", required=True, type=float, help="Degrees north.")
@click.option("--lon", required=True, type=float, help="Degrees east.")
@click.option("--radius", required=True, type=_metres, metavar="DISTANCE", help="Such as 500m or 2km.")
@click.option(
    "--since", default="1h", type=age_or_time, metavar="AGE|TIME", help="By arrival. The default is 1h."
)
@click.option("--limit", default=10, type=click.IntRange(1, 100_000), help="How many. The default is 10.")
@reveal_options
@standard_options
def nearby(
    name: str,
    lat: float,
    lon: float,
    radius: float,
    since: timedelta | int,
    limit: int,
    reveal: bool,
    reason: str,
    env_name: str,
    as_json: bool,
) -> None:
    """Rank a stream's recent validated records by their distance from a position."""
    from headrace.client.nearby import nearby

    stream = open_running(env_name).stream(name)
    catalog, display = open_catalog(env_name), open_display(stream, env_name, "nearby", reveal, reason)
    records = nearby(stream, catalog, lat, lon, radius, since=since, limit=limit, display=display)
    if as_json:
        return print_json({"records": records})
    for record in records:
        click.echo(f"{record['distance_m']:>10,.1f} m  {printable_json(record['value'])}")
    if not records:
        click.echo("Nothing that near and that recent.", err=True)
