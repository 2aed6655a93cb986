"""Each Python peer's own virtual environment, since its pins and ours conflict."""

import subprocess
import venv
from pathlib import Path

import click

PEERS = Path(__file__).parent / "peers"
_VENVS = Path(__file__).parent / ".venvs"


def python_for(peer: str) -> Path:
    """Installs `peers/PEER.txt` on first use, and again when it has changed."""
    pins, folder = PEERS / f"{peer}.txt", _VENVS / peer
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not (python.exists() and installed.exists() and installed.read_text() == pins.read_text()):
        click.echo(f"Installing {peer} into {folder}", err=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", pins]
        if subprocess.run(install).returncode:
            raise click.ClickException(f"pip could not install {pins}; leave {peer} out with --only")
        installed.write_text(pins.read_text())
    return python
