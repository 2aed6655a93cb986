"""Signatures by SSH keys, through `ssh-keygen -Y`, so that agents and hardware keys work."""

import base64
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from headrace.core.errors import ConfigError, Unreachable

#: Keeps a signature made for something else, such as a git commit, from verifying here.
_NAMESPACE = "change@headrace"
_KEY = re.compile(
    r"(ssh-ed25519|ssh-rsa|ecdsa-sha2-nistp\d{3}|sk-(?:ssh-ed25519|ecdsa-sha2-nistp256)@openssh\.com)"
    r"\s+(\S+)(?:\s.*)?"
)


def public_key(text: str) -> str:
    """Normalises a .pub line to `TYPE BASE64`, by which keys are compared. Raises ValueError."""
    match = _KEY.fullmatch(text.strip())
    try:
        blob = base64.b64decode(match[2], validate=True) if match else b""
    except ValueError:
        blob = b""
    parts = _parts(blob)
    if not match or len(parts) < 2 or parts[0] != match[1].encode() or _is_padded(parts):
        raise ValueError("must be the whole line of a .pub file, like `ssh-ed25519 AAAA...`")
    return f"{match[1]} {base64.b64encode(blob).decode()}"


def _parts(blob: bytes) -> list[bytes]:
    """The blob's length-prefixed strings; none if it is cut short."""
    parts = []
    while blob:
        end = 4 + int.from_bytes(blob[:4])
        if end > len(blob):
            return []
        parts.append(blob[4:end])
        blob = blob[end:]
    return parts


def _is_padded(parts: list[bytes]) -> bool:
    """OpenSSH ignores leading zeros in RSA's numbers, which would give one key several spellings."""
    return parts[0] == b"ssh-rsa" and any(part[:1] == b"\0" and part[1:2] < b"\x80" for part in parts[1:])


@dataclass(frozen=True)
class Signer:
    """`file` is a private key, or a public one whose private half is in the agent."""

    file: Path

    @classmethod
    def generate(cls, file: Path) -> Self:
        """A new key with no passphrase, such as a lease's delegate."""
        _output("-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(file))
        return cls(file)

    @cached_property
    def key(self) -> str:
        for file in self.file, Path(f"{self.file}.pub"):
            try:
                return public_key(file.read_text(encoding="utf-8-sig"))
            except (OSError, ValueError):
                continue
        try:
            return public_key(_output("-y", "-f", str(self.file)))
        except ValueError:
            raise ConfigError(f"{self.file} is not a kind of SSH key that can be used") from None

    def sign(self, data: bytes) -> str:
        """May block on a passphrase prompt, or on a hardware key's touch."""
        # From a file, since ssh-keygen asks for a passphrase only if standard input is the terminal.
        with tempfile.TemporaryDirectory() as folder:
            (message := Path(folder, "statement")).write_bytes(data)
            _output("-Y", "sign", "-n", _NAMESPACE, "-f", str(self.file), str(message))
            return Path(f"{message}.sig").read_text()


@lru_cache(maxsize=64)
def verifies(key: str, signature: str, data: bytes) -> bool:
    """`key` must have been through `public_key`. Raises Unreachable if ssh-keygen gives no answer."""
    with tempfile.TemporaryDirectory() as folder:
        signers, file = Path(folder, "signers"), Path(folder, "signature")
        signers.write_text(f"signer {key}\n")
        file.write_bytes(signature.encode())
        options = "-n", _NAMESPACE, "-I", "signer", "-f", str(signers), "-s", str(file)
        done = _keygen("-Y", "verify", *options, data=data)
    # A killed ssh-keygen must not count as a bad signature, or readers' states would diverge.
    if done.returncode and b"Could not verify signature" not in done.stdout + done.stderr:
        raise Unreachable(f"ssh-keygen could not check a signature: {done.stderr.decode(errors='replace')}")
    return not done.returncode


def _output(*arguments: str) -> str:
    done = _keygen(*arguments)
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").replace("@", "").split())
        raise ConfigError(f"cannot use the key: {said}")
    return done.stdout.decode()


def _keygen(*arguments: str, data: bytes | None = None) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(["ssh-keygen", *arguments], input=data, capture_output=True, check=False)
    except FileNotFoundError:
        raise ConfigError("change control needs ssh-keygen; install OpenSSH 8.2 or later") from None
