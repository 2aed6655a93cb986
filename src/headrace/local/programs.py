"""Java and Redis: from PATH where they are fit for use, else from conda-forge."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from headrace.errors import Unreachable
from headrace.local.downloads import STDERR, cached


def java() -> Path:
    found = _on_path("java", "-version", r'version "(\d+)', least=17)
    return found or _from_conda("openjdk", 21) / "lib" / "jvm" / "bin" / "java"


def redis_server() -> Path:
    found = _on_path("redis-server", "--version", r"v=(\d+)", least=6)
    return found or _from_conda("redis-server", 8) / "bin" / "redis-server"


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
    STDERR.print(f"Downloading {spec} from conda-forge into {prefix}")
    shutil.rmtree(prefix)  # what an interrupted installation left
    command = [sys.executable, "-P", "-m", "headrace.local.conda", spec, str(prefix)]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise Unreachable(
            f"cannot install {spec} from conda-forge: {result.stdout.strip()}\n"
            "Check the network and try again, or install it yourself and put it on PATH."
        )
