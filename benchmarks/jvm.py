"""Java programs: their jars, each checked against a pinned SHA-256, and their compiled classes."""

import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from click import ClickException

from benchmarks.programs import Command
from benchmarks.venvs import PEERS
from headrace.local.downloads import Jar, cached, download, java

# The collector with the highest throughput, and a heap that need not grow.
_OPTIONS = ("-XX:+UseParallelGC", "-Xms1g", "-Xmx1g")


def jvm_peer(main: str, libraries: str) -> Command:
    """Runs `peers/MAIN.java` on the jars of `peers/LIBRARIES.txt`."""
    return java_program(PEERS / f"{main}.java", PEERS / f"{libraries}.txt", _OPTIONS)


def java_program(source: Path, pins: Path, options: Sequence[str]) -> Command:
    """Downloads and compiles on first use, and again after a change."""
    jars = cached(_named(pins.stem, pins), lambda folder: _download(pins, folder)) / "*"
    sources = sorted(source.parent.glob("*.java"))
    classes = cached(_named(source.stem, *sources), lambda folder: _compile(source, jars, folder))
    return [java(), *options, "-cp", f"{classes}{os.pathsep}{jars}", source.stem]


def _named(stem: str, *files: Path) -> str:
    return f"{stem}-{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:8]}"


def _download(pins: Path, folder: Path) -> None:
    lines = [line for line in pins.read_text().splitlines() if not line.startswith("#")]
    download([Jar(*line.replace(":", " ").split()) for line in lines], folder, pins.stem)


def _compile(source: Path, jars: Path, folder: Path) -> None:
    javac = java().resolve().with_name("javac")
    command = [javac, "-cp", jars, "-sourcepath", source.parent, "-d", folder, source]
    if not javac.exists() or subprocess.run(command).returncode:
        raise ClickException(f"{javac} could not compile {source}; install a JDK")
