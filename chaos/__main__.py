"""The command line."""

import gc
import logging
import pickle
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.report import hardware
from chaos.campaign import Campaign, Options
from chaos.checker import check
from chaos.sabotage import BREAKAGES
from chaos.summary import summary

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, default=1, help="Draws the records, the faults and their pauses.")
@click.option("--records", type=click.IntRange(5_000, 5_000_000), default=1_000_000, help="At least so many.")
@click.option("--faults", type=click.IntRange(0, 5_000), default=200, help="At least so many.")
@click.option("--seconds", type=click.IntRange(10, 14_400), default=480, help="To spread the records over.")
@click.option(
    "--break",
    "breakages",
    multiple=True,
    type=click.Choice(list(BREAKAGES)),
    help="Break the workers so, and succeed only if the checker notices. May be repeated.",
)
@click.option("--keep", is_flag=True, help="Keep logs and data even if all is well.")
def main(seed: int, records: int, faults: int, seconds: int, breakages: tuple[str, ...], keep: bool) -> None:
    """Run a fault campaign. Exits with 1 if anything is wrong, and then keeps its logs and data."""
    if sys.platform != "linux":
        raise click.UsageError("the campaign needs Linux, to limit the files of a running process")
    folder, passed = Path(tempfile.mkdtemp(prefix="headrace-chaos-")), False
    _prepare_process(folder)
    try:
        passed = _run(Campaign(Options(seed, records, faults, seconds, breakages), folder), folder, keep)
    finally:
        if passed and not keep:
            shutil.rmtree(folder)
        else:
            click.echo(f"Logs and data are in {folder}")
    sys.exit(0 if passed else 1)


def _run(campaign: Campaign, folder: Path, keep: bool) -> bool:
    machine, history = hardware(), campaign.run()
    with campaign.phase("check"):
        findings = check(history)
    click.echo(
        "\n".join(
            ["", machine, *summary(campaign, history, findings), "", *findings.lines(), *campaign.troubles]
        )
    )
    if breakages := campaign.options.breakages:
        unnoticed = [name for name in breakages if not findings.wrong[BREAKAGES[name].shows_as]]
        passed, verdict = not unnoticed, f"The checker missed {', '.join(unnoticed) or 'no breakage'}."
    else:
        passed = not findings.wrong and not campaign.troubles
        verdict = "Nothing is wrong." if passed else "The campaign has failed."
    click.echo(verdict)
    if keep or not passed:
        (folder / "history.pickle").write_bytes(pickle.dumps(history))
    return passed


def _prepare_process(folder: Path) -> None:
    def interrupt(*_: object) -> None:
        for number in _SIGNALS:  # A second one must not cut the stopping short.
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        signal.signal(number, interrupt)
    shown, kept = logging.StreamHandler(), logging.FileHandler(folder / "campaign.log")
    shown.setLevel(logging.INFO)
    shown.setFormatter(logging.Formatter("%(asctime)s %(message).140s", "%X"))
    logging.basicConfig(format="%(asctime)s %(message)s", handlers=[shown, kept])
    logging.getLogger("chaos").setLevel(logging.DEBUG)
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (most, most))  # For every process that it starts.
    gc.set_threshold(1_000_000)  # The checker holds millions of records.


if __name__ == "__main__":
    main(prog_name="python -m chaos")
