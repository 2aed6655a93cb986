"""URLs, and the rule that a connector talks to one origin only."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote_plus, urlencode

import httpx

from headrace.connectors.config.secrets import VARIABLE
from headrace.connectors.errors import BadReply, ForeignOrigin
from headrace.core.errors import ConfigError

_READY_TO_SEND = re.compile(r"/[!$-~]*")


@dataclass(frozen=True)
class HttpUrl:
    """Kept as text, since parsing a URL costs as much as reading a small page."""

    origin: str
    #: The path and query, as they go on the wire.
    target: str = field(repr=False)

    @property
    def text(self) -> str:
        return self.origin + self.target

    def param(self, name: str) -> str | None:
        return parse_qs(self.target.partition("?")[2]).get(name, [None])[0]

    def with_params(self, params: Mapping[str, str | Sequence[str]]) -> "HttpUrl":
        """Sets `params`, and leaves the rest of the query spelt as it is."""
        if not params:
            return self
        path, _, query = self.target.partition("?")
        pairs = filter(None, query.split("&"))
        kept = [pair for pair in pairs if unquote_plus(pair.partition("=")[0]) not in params]
        return HttpUrl(self.origin, f"{path}?{'&'.join([*kept, urlencode(params, doseq=True)])}")

    def follow(self, link: str) -> "HttpUrl":
        """Resolves a link, which may be relative. Raises BadReply."""
        if link.startswith(self.origin) and _READY_TO_SEND.fullmatch(link, len(self.origin)):
            return HttpUrl(self.origin, link[len(self.origin) :])
        try:
            return _from_httpx(httpx.URL(self.text).join(link))
        except (httpx.InvalidURL, ValueError):
            raise BadReply("the API's link or redirect is not an address") from None

    def within(self, first: "HttpUrl") -> "HttpUrl":
        """Raises ForeignOrigin unless this is `first`'s origin, or its host upgraded to HTTPS."""
        if self.origin != first.origin:
            url = httpx.URL(first.origin)
            if url.port is not None or self.origin != f"https://{url.netloc.decode()}":
                raise ForeignOrigin(
                    f"the API points to {self.origin}, but this connector talks to {first.origin} only; "
                    "if the API has moved, change url"
                )
        return self


def check_url(text: str) -> str:
    """Raises ValueError unless `text` is an HTTP address, or could be once its variables are filled in."""
    if not VARIABLE.match(text):
        _parse(VARIABLE.sub("1", text))
    return text


def expanded_url(text: str, key: str) -> HttpUrl:
    try:
        return _parse(text)
    except ValueError as error:
        raise ConfigError(f"{key}, with its environment variables filled in, {error}") from None


def _from_httpx(url: httpx.URL) -> HttpUrl:
    return HttpUrl(f"{url.scheme}://{url.netloc.decode()}", url.raw_path.decode())


def _parse(text: str) -> HttpUrl:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ValueError("must be an address like https://api.example.com/items")
    if url.userinfo:
        raise ValueError("must not hold a name and password; put them under auth")
    return _from_httpx(url)
