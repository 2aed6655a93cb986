"""The programs that the local stack runs, kept in the user's cache.

Kafka's jars come from Maven Central, each checked against a pinned SHA-256. Java and Redis come from PATH
where they are recent enough, else from conda-forge.
"""

import hashlib
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from headrace.core.errors import Refused, Unreachable

#: Progress goes here, so that standard output holds only a command's answer.
_STDERR = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def java() -> Path:
    found = _on_path("java", "-version", r'version "(\d+)', least=17)
    return found or _from_conda("openjdk", 21) / "lib" / "jvm" / "bin" / "java"


def redis_server() -> Path:
    found = _on_path("redis-server", "--version", r"v=(\d+)", least=6)
    return found or _from_conda("redis-server", 8) / "bin" / "redis-server"


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The cache's directory `name`. `fill` runs in one process at a time, until it has once succeeded."""
    directory = user_cache_path("headrace") / name
    complete = directory / ".complete"
    if not complete.exists():
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory.with_name(f"{name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            _STDERR.print("Waiting for another headrace command to finish the same download")
            held = lock.acquire()
        with held:
            if not complete.exists():
                fill(directory)
                complete.touch()
    return directory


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
    _STDERR.print(f"Downloading {title} ({len(missing)} files) into {directory}")
    with ThreadPoolExecutor(4) as pool:
        fetched = pool.map(lambda jar: _fetch(jar, partial).replace(directory / jar.file), missing)
        try:
            list(track(fetched, title, len(missing), console=_STDERR))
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


def _on_path(name: str, flag: str, major: str, least: int) -> Path | None:
    """Passes over a version that is too old, and a stub that only offers to install one."""
    path = shutil.which(name)
    if path is None:
        return None
    try:
        answer = subprocess.run([path, flag], capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = re.search(major, answer.stdout + answer.stderr)
    return Path(path).absolute() if version and int(version[1]) >= least else None


def _from_conda(package: str, major: int) -> Path:
    return cached(f"{package}-{major}", lambda prefix: _install(f"{package} {major}.*", prefix))


def _install(spec: str, prefix: Path) -> None:
    _STDERR.print(f"Downloading {spec} from conda-forge into {prefix}")
    shutil.rmtree(prefix)  # what an interrupted installation left
    command = [sys.executable, "-P", "-m", "headrace.local.conda", spec, str(prefix)]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise Unreachable(
            f"cannot install {spec} from conda-forge: {result.stdout.strip()}\n"
            "Check the network and try again, or install it yourself and put it on PATH."
        )
