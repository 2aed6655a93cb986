"""One worker decodes Avro orders, applies five rules, drops duplicates and adds a geohash, exactly once."""

import click

from benchmarks.bench import Bench, Options
from benchmarks.gate.contenders import CONTENDERS, Contender
from benchmarks.gate.orders import Input, fill
from benchmarks.gate.outputs import require_output
from benchmarks.programs import running
from benchmarks.report import Result, print_results
from benchmarks.timing import Timing, follow

RECORDS = 2_000_000
#: How many times as fast as the second contender the first must be.
TARGETS = {("headrace", "quix"): 3.0, ("guarded", "headrace"): 0.5}


def run(bench: Bench, options: Options) -> bool:
    chosen = {name: one for name, one in CONTENDERS.items() if name in (options.only or CONTENDERS)}
    records = options.records or RECORDS
    shares = {name: min(records, one.most_records or records) for name, one in chosen.items()}
    timings: dict[str, list[Timing]] = {name: [] for name in chosen}
    with bench.lane() as lane:
        inputs = {share: fill(lane.env, share) for share in set(shares.values())}
        for number in range(1, options.runs + 1):
            for name, contender in chosen.items():
                timings[name].append(timing := _race(bench, contender, inputs[shares[name]]))
                click.echo(f"Run {number}, {name}: {timing.per_second:,.0f} records/s, checked", err=True)
    results = {name: Result(one.title, shares[name], timings[name]) for name, one in chosen.items()}
    print_results(results, "headrace")
    verdicts = [_meets(results, *pair, least) for pair, least in TARGETS.items()]
    return all(verdicts)


def _race(bench: Bench, contender: Contender, source: Input) -> Timing:
    with bench.lane() as lane:
        job = contender.prepare(lane, source)
        with running(job.command, lane.folder) as program:
            timing = follow(program, bench.cluster, job.group, source.topic, source.everything.count)
        for topic, expected in job.outputs.items():
            require_output(bench.cluster, contender.title, topic, expected)
    return timing


def _meets(results: dict[str, Result], ours: str, peer: str, least: float) -> bool:
    target = f"Target for {CONTENDERS[ours].title}: at least {least:g} times {CONTENDERS[peer].title}"
    if not {ours, peer} <= results.keys():
        click.echo(f"{target}. Not judged, since one of the two did not run.")
        return True
    ratio = results[ours].per_second / results[peer].per_second
    click.echo(f"{target}. {'Met' if ratio >= least else 'MISSED'}, at {ratio:.2f}.")
    return ratio >= least
