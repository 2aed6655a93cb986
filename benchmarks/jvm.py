"""The JVM peer: its jars, each checked against a pinned SHA-256, and its compiled class."""

import hashlib
import os
import subprocess
from pathlib import Path

from click import ClickException

from benchmarks.programs import Command
from benchmarks.venvs import PEERS
from headrace.local.downloads import Jar, cached, download, java

_SOURCE, _PINS = PEERS / "StreamsGate.java", PEERS / "kafka-streams.txt"
# The collector with the highest throughput, and a heap that need not grow.
_OPTIONS = ("-XX:+UseParallelGC", "-Xms1g", "-Xmx1g")


def streams_gate() -> Command:
    """Downloads and compiles on first use, and again after a change."""
    jars = cached(_named("kafka-streams", _PINS), _download) / "*"
    classes = cached(_named("streams-gate", _SOURCE), lambda folder: _compile(jars, folder))
    return [java(), *_OPTIONS, "-cp", f"{classes}{os.pathsep}{jars}", _SOURCE.stem]


def _named(stem: str, file: Path) -> str:
    return f"{stem}-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}"


def _download(folder: Path) -> None:
    lines = [line for line in _PINS.read_text().splitlines() if not line.startswith("#")]
    download([Jar(*line.replace(":", " ").split()) for line in lines], folder, "Kafka Streams")


def _compile(jars: Path, folder: Path) -> None:
    javac = java().resolve().with_name("javac")
    if not javac.exists() or subprocess.run([javac, "-cp", jars, "-d", folder, _SOURCE]).returncode:
        raise ClickException(f"{javac} could not compile {_SOURCE}; install a JDK, or use --only")
