"""Apache Kafka's jars, from Maven Central, each checked against a pinned SHA-256."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from rich.progress import track

from headrace.errors import Refused, Unreachable
from headrace.local.downloads import STDERR, cached


class Jar(NamedTuple):
    sha256: str
    group: str
    artifact: str
    version: str

    @property
    def file(self) -> str:
        return f"{self.artifact}-{self.version}.jar"


def kafka_jars() -> Path:
    """The directory that holds them all, downloaded on first use."""
    pins = files("headrace.local").joinpath("kafka-jars.txt").read_text()
    jars = [Jar(*line.replace(":", " ").split()) for line in pins.splitlines() if not line.startswith("#")]
    version = next(jar.version for jar in jars if jar.artifact == "kafka-clients")
    name = f"kafka-{version}-{hashlib.sha256(repr(jars).encode()).hexdigest()[:8]}"
    return cached(name, lambda directory: download(jars, directory, f"Apache Kafka {version}"))


def download(jars: list[Jar], directory: Path, title: str) -> None:
    """A jar gets its final name only once it is checked, so an interrupted download resumes."""
    missing = [jar for jar in jars if not (directory / jar.file).exists()]
    partial = directory / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    STDERR.print(f"Downloading {title} ({len(missing)} files) into {directory}")
    with ThreadPoolExecutor(4) as pool:
        fetched = pool.map(lambda jar: _fetch(jar, partial).replace(directory / jar.file), missing)
        try:
            list(track(fetched, title, len(missing), console=STDERR))
        finally:
            pool.shutdown(cancel_futures=True)
    shutil.rmtree(partial, ignore_errors=True)


def _fetch(jar: Jar, partial: Path) -> Path:
    from jgo.maven import MavenContext

    maven = MavenContext(repo_cache=partial, timeout=30)
    try:
        path: Path = maven.project(jar.group, jar.artifact).at_version(jar.version).artifact().resolve()
    except (OSError, RuntimeError) as error:
        raise Unreachable(f"cannot download {jar.file}: {error}\nCheck the network and try again.") from None
    if hashlib.sha256(path.read_bytes()).hexdigest() != jar.sha256:
        raise Refused(
            f"{jar.file} does not have its pinned SHA-256, so it is not used; "
            "try again, and check any proxy between you and Maven Central"
        )
    return path
