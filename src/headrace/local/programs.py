"""Java and Redis: from PATH where they are fit for use, else from conda-forge."""

import asyncio
import re
import shutil
import subprocess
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
    return cached(f"{package}-{major}", lambda prefix: asyncio.run(_install(f"{package} {major}.*", prefix)))


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    STDERR.print(f"Downloading {spec} from conda-forge into {prefix}")
    shutil.rmtree(prefix)  # what an interrupted installation left
    try:
        records = await rattler.solve(
            ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=STDERR.is_terminal)
    except Exception as error:  # rattler's errors share no other base
        raise Unreachable(
            f"cannot install {spec} from conda-forge: {error}\n"
            "Check the network and try again, or install it yourself and put it on PATH."
        ) from None
