"""Addresses, and the rule that a connector talks to one origin."""

import httpx

from headrace.connectors.errors import BadReply, ForeignOrigin
from headrace.connectors.secrets import VARIABLE
from headrace.errors import ConfigError


def check_url(text: str) -> str:
    """Raises ValueError unless `text` is an HTTP address, as far as its variables let one tell."""
    if not VARIABLE.match(text):
        _parse(VARIABLE.sub("1", text))
    return text


def expanded_url(text: str, key: str) -> httpx.URL:
    try:
        return _parse(text)
    except ValueError as error:
        raise ConfigError(f"{key}, with its environment variables filled in, {error}") from None


def origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def absolute(current: httpx.URL, link: str) -> str:
    """A link that is whole already stays spelt as it is."""
    try:
        return link if httpx.URL(link).is_absolute_url else str(current.join(link))
    except (httpx.InvalidURL, ValueError):
        raise BadReply("the API's link or redirect is not an address") from None


def resolve(current: httpx.URL, link: str, home: httpx.URL) -> httpx.URL:
    """Where `link` leads from `current`. Raises ForeignOrigin unless that is `home`'s origin."""
    url = httpx.URL(absolute(current, link))
    upgraded = (home.scheme, home.port, url.scheme, url.port) == ("http", None, "https", None)
    if origin(url) != origin(home) and not (upgraded and url.host == home.host):
        raise ForeignOrigin(
            f"the API points to {origin(url)}, but this connector talks to {origin(home)} only; "
            "if the API has moved, change url"
        )
    return url


def with_params(url: httpx.URL, params: httpx.QueryParams) -> httpx.URL:
    """Sets `params`, and leaves the rest of the query spelt as it is."""
    if not params:
        return url
    pairs = url.query.decode().split("&")
    kept = [pair for pair in pairs if pair and not any(name in params for name in httpx.QueryParams(pair))]
    return url.copy_with(query="&".join([*kept, str(params)]).encode())


def _parse(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ValueError("must be an address like https://api.example.com/items")
    if url.userinfo:
        raise ValueError("must not hold a name and password; put them under auth")
    return url
