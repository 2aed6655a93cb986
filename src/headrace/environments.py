"""The shape of `headrace.toml`."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

_BROKER = re.compile(r"([A-Za-z_]+://)?([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?")


def _brokers(text: str) -> str:
    brokers = text.replace(",", " ").split()
    if not brokers or not all(map(_BROKER.fullmatch, brokers)):
        raise ValueError("must be HOST:PORT, or several with commas between; a login goes in the kafka table")
    return ",".join(brokers)


def _joined(value: Any) -> Any:
    is_list_of_text = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return ",".join(value) if is_list_of_text else value


def _is_url(text: str, *schemes: str) -> bool:
    try:
        url = urlsplit(text)
        found = url.path if url.scheme == "unix" else url.hostname and url.port != 0
    except ValueError:
        return False
    return url.scheme in schemes and bool(found) and "@" not in url.path + url.query + url.fragment


def _registry_url(text: str) -> str:
    urls = [url.strip() for url in text.split(",")]
    if not all(_is_url(url, "http", "https") for url in urls):
        raise ValueError("must be a URL such as https://HOST:PORT, with any password in it percent-encoded")
    return ",".join(urls)


def _redis_url(text: str) -> str:
    if not _is_url(text.strip(), "redis", "rediss", "unix"):
        raise ValueError("must be a URL such as redis://HOST:PORT, with any password in it percent-encoded")
    return text.strip()


def _webhook(text: str) -> str:
    url = urlsplit(text.strip())
    if not _is_url(f"{url.scheme}://{url.netloc}", "http", "https"):
        raise ValueError("must be a URL such as https://HOST/PATH")
    return text.strip()


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]*", text):
        raise ValueError("may hold only what a topic's name may: letters, digits, '.', '_' and '-'")
    return text


def _pin(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", pin := text.strip().lower()):
        raise ValueError("must be the 64 characters that `headrace change init` printed")
    return pin


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, hide_input_in_errors=True)


class RegistryTable(_Table):
    url: Annotated[str, AfterValidator(_registry_url)]
    username: str | None = None
    password: str | None = None
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None
    key_password: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_url_alone(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _in_pairs(self) -> "RegistryTable":
        if (self.username is None) != (self.password is None):
            raise ValueError("give both username and password, or neither")
        if self.username is not None and "@" in self.url:
            raise ValueError("give the login in the URL or as username and password, not both")
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        return self


Webhook = Annotated[str, AfterValidator(_webhook)]


class AlertsTable(_Table):
    #: For every owner who has none below.
    webhook: Webhook | None = None
    owners: dict[str, Webhook] = {}


class LocalTable(_Table):
    """`[env.local]`, whose addresses are the local stack's."""

    prefix: Annotated[str, AfterValidator(_prefix)] = ""
    kafka: dict[str, Any] = {}
    consumer: dict[str, Any] = {}
    producer: dict[str, Any] = {}
    alerts: AlertsTable = AlertsTable()
    pin: Annotated[str, AfterValidator(_pin)] | None = None


class EnvironmentTable(LocalTable):
    bootstrap: Annotated[str, BeforeValidator(_joined), AfterValidator(_brokers)]
    registry: RegistryTable
    redis: Annotated[str, AfterValidator(_redis_url)] | None = None


class WorkspaceFile(_Table):
    """Only the environment in use is read further, so another's variables need not be set."""

    env: dict[str, dict[str, Any]] = {}
