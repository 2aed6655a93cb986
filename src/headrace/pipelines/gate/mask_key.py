"""The secret that masked hashes are keyed with. All workers must hold the same, or joins would miss."""

import hmac
import os

import msgspec

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.errors import ConfigError
from headrace.formats import load_json

VERSION = 1
_LEAST_BYTES = 16


class _Proof(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    digest: str


def secret_in(variable: str, stream: str) -> bytes:
    secret = os.fsencode(os.environ.get(variable, "").strip())
    if len(secret) < _LEAST_BYTES:
        raise ConfigError(
            f"{stream}: `masked` needs a secret of {_LEAST_BYTES} characters or more in the "
            f"environment variable {variable}; make one with `openssl rand -hex 32`, and keep it"
        )
    return secret


def mask_key(variable: str, catalog: Catalog, manifest: Manifest) -> bytes:
    """The first worker leaves a digest in the catalog, against which the others check theirs."""
    secret, name = secret_in(variable, manifest.stream), f"mask/{manifest.stream}/{variable}"
    proof = _Proof(digest=hmac.digest(secret, manifest.secret.encode(), "sha256").hex())
    catalog.update(name, lambda: None if catalog.record(name) else proof)
    if load_json(catalog.record(name), _Proof, VERSION, f"{name} in {catalog.topic}") != proof:
        raise ConfigError(
            f"{manifest.stream}: {variable} is not the secret that the stream has been masked with. Set that "
            "one; or, to change all hashes from now on, name another variable in masked.keyVariable"
        )
    return secret
