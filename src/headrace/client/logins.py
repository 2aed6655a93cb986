"""An environment's librdkafka login, in the terms of Faust's own Kafka client."""

import ssl
from pathlib import Path

from faust.auth import Credentials, SASLCredentials, SSLCredentials

from headrace.errors import ConfigError
from headrace.settings import Environment

_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_SECURITY = ("ssl", "sasl", "security", "enable.ssl", "enable.sasl")


def credentials(env: Environment) -> Credentials | None:
    """Raises ConfigError for a TLS or SASL setting that cannot be carried over. Tuning is passed over."""
    left = {k: str(v) for k, v in {**env.kafka, **env.consumer}.items() if k.startswith(_SECURITY)}
    protocol = left.pop("security.protocol", "plaintext").lower()
    context = _context(env, left) if protocol.endswith("ssl") else None
    mechanism = left.pop("sasl.mechanism", left.pop("sasl.mechanisms", "GSSAPI")).upper()
    username, password = left.pop("sasl.username", None), left.pop("sasl.password", None)
    in_use = [name for name in left if ("sasl" if "sasl" in name else "ssl") in protocol]
    if protocol.startswith("sasl") and mechanism not in _MECHANISMS:
        in_use.insert(0, f"sasl.mechanism = {mechanism}")
    if in_use:
        raise ConfigError(
            f"env.{env.name}: Faust's Kafka client has no equivalent of {', '.join(in_use)}. It takes "
            f"{', '.join(_MECHANISMS)} and PEM files; give the monitor and agents an environment with those"
        )
    if protocol.startswith("sasl"):
        return SASLCredentials(username=username, password=password, mechanism=mechanism, ssl_context=context)
    return SSLCredentials(context) if context else None


def _context(env: Environment, left: dict[str, str]) -> ssl.SSLContext:
    """Takes the settings that it uses out of `left`."""
    authority, text = left.pop("ssl.ca.location", "probe"), left.pop("ssl.ca.pem", None)
    certificate, key = left.pop("ssl.certificate.location", None), left.pop("ssl.key.location", None)
    password = left.pop("ssl.key.password", "")
    place = None if authority in ("", "probe") else authority
    try:
        if place and Path(place).is_dir():
            context = ssl.create_default_context(capath=place, cadata=text)
        else:
            context = ssl.create_default_context(cafile=place, cadata=text)
        if certificate:
            context.load_cert_chain(certificate, key, lambda: password)
    except OSError as error:
        raise ConfigError(f"env.{env.name}: its TLS files cannot be loaded: {error}") from None
    context.check_hostname = left.pop("ssl.endpoint.identification.algorithm", "https").lower() != "none"
    if left.pop("enable.ssl.certificate.verification", "true").lower() in ("false", "0"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
