"""The credentials that a request carries, by `auth.type`."""

import base64
import math
import time
from dataclasses import dataclass, field
from urllib.parse import quote_plus, urlencode

from headrace.connectors.config.paths import find
from headrace.connectors.config.secrets import Secrets
from headrace.connectors.config.sections import AuthSection
from headrace.connectors.config.urls import expanded_url
from headrace.connectors.errors import CredentialsRefused, RequestRefused
from headrace.connectors.http import replies
from headrace.connectors.http.transport import HttpTransport
from headrace.connectors.items import as_text


@dataclass(repr=False)
class ApiCredentials:
    """Fixed credentials: a bearer token, a name and password, an API key, or none."""

    headers: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)

    def current_headers(self) -> dict[str, str]:
        """May block to renew them."""
        return self.headers

    def invalidate(self) -> bool:
        """Call after a 401. Returns whether the next request will carry new credentials."""
        return False


class OAuthCredentials(ApiCredentials):
    """OAuth2 client credentials: gets an access token, and a new one at nine tenths of its life."""

    def __init__(self, auth: AuthSection, secrets: Secrets, transport: HttpTransport) -> None:
        super().__init__()
        self._secrets, self._transport = secrets, transport
        self._url = expanded_url(secrets.expand(auth.token_url), "auth.tokenUrl")
        self._renew_at = -math.inf
        client, secret = secrets.expand([auth.client_id, auth.client_secret])
        form = {"grant_type": "client_credentials", "scope": auth.scope, "audience": auth.audience}
        self._form = secrets.expand({name: value for name, value in form.items() if value})
        self._login = {"Content-Type": "application/x-www-form-urlencoded"}
        if auth.client_auth == "body":
            self._form |= {"client_id": client, "client_secret": secret}
        else:
            self._login |= _basic(quote_plus(client), quote_plus(secret), secrets)

    def current_headers(self) -> dict[str, str]:
        if time.monotonic() >= self._renew_at:
            self._renew()
        return self.headers

    def invalidate(self) -> bool:
        self._renew_at = -math.inf
        return True

    def _renew(self) -> None:
        asked = time.monotonic()
        reply = self._transport.send(self._url, self._login, urlencode(self._form).encode())
        try:
            grant = replies.parse(reply, self._secrets)
        except (RequestRefused, CredentialsRefused) as error:
            raise CredentialsRefused(f"auth.tokenUrl gave no access token: {error}") from None
        if not (token := find(grant, "access_token")) or not isinstance(token, str):
            raise CredentialsRefused("the reply of auth.tokenUrl has no access_token; check the address")
        self._secrets.add("access-token", token)
        self.headers = {"Authorization": f"Bearer {token}"}
        life = as_text(find(grant, "expires_in")).partition(".")[0]
        self._renew_at = asked + 0.9 * float(life) if life.isdecimal() else math.inf


def credentials(auth: AuthSection | None, secrets: Secrets, transport: HttpTransport) -> ApiCredentials:
    if auth is None:
        return ApiCredentials()
    if auth.type == "oauth2":
        return OAuthCredentials(auth, secrets, transport)
    if auth.type == "basic":
        name, password = secrets.expand([auth.username, auth.password or ""])
        return ApiCredentials(_basic(name, password, secrets))
    if auth.type == "bearer":
        return ApiCredentials({"Authorization": f"Bearer {secrets.expand(auth.token)}"})
    if auth.header:
        return ApiCredentials({auth.header: secrets.expand(auth.key)})
    return ApiCredentials(params={str(auth.param): secrets.expand(auth.key)})


def _basic(name: str, password: str, secrets: Secrets) -> dict[str, str]:
    encoded = base64.b64encode(f"{name}:{password}".encode()).decode()
    secrets.add("basic-credentials", encoded)
    return {"Authorization": f"Basic {encoded}"}
