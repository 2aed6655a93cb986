"""`make fuzz`: each target in turn, in a process of its own. Exits with 1 if any has a fault."""

import re
import subprocess
import sys
from pathlib import Path

import click

from fuzz.examples import ROOT
from fuzz.targets import TARGETS

_LIMITS = ["-timeout=10", "-rss_limit_mb=2048", "-max_len=4096", "-len_control=0"]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", default=60, show_default=True, help="For each target.")
@click.option("--seed", default=0, help="libFuzzer's; by default a new one.")
@click.option("--folder", type=Path, default=ROOT / "fuzz/.runs", help="For corpora, logs and faults.")
@click.option("--replay", type=click.File("rb"), help="Runs this input alone, to show its traceback.")
def main(names, seconds, seed, folder, replay):
    if replay:
        data = replay.read()
        for name in names or [Path(replay.name).parent.name]:
            click.echo("accepted" if TARGETS[name].accepts(data) else "refused")
        return
    click.echo(
        "| Target | Executions | Edges from the seeds | Edges at the end | Faults |\n|---|---|---|---|---|"
    )
    flags = [*_LIMITS, f"-max_total_time={seconds}", f"-seed={seed}"]
    faults = [fault for name in names or TARGETS for fault in _fuzz(name, folder / name, flags)]
    for fault in faults:
        click.echo(fault, err=True)
    sys.exit(bool(faults))


def _fuzz(name, folder, flags):
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("fault-*"):
        old.rename(folder / "corpus" / old.name)  # It is tried again, and comes back unless it was mended.
    log = folder / "log"
    with log.open("wb") as output:
        command = ["nice", sys.executable, "-m", "fuzz.session", name, folder.resolve(), *flags]
        failed = subprocess.run(command, cwd=ROOT, stdout=output, stderr=output).returncode
    progress = re.findall(
        r"^#(\d+)\s+(?!pulse)\w+\s+cov: (\d+)", log.read_text(errors="replace"), re.MULTILINE
    )
    (_, first), (runs, last) = (progress[0], progress[-1]) if progress else [(0, 0)] * 2
    faults = sorted(folder.glob("fault-*")) or [log] * bool(failed)
    click.echo(f"| `{name}` | {int(runs):,} | {int(first):,} | {int(last):,} | {len(faults)} |")
    return faults


main()
