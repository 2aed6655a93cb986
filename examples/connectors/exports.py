"""One file is one page, and its name is the page token."""

import json
from decimal import Decimal

import httpx

from headrace.connectors import Page, PageRequest
from headrace.connectors.errors import TransientError


def fetch(request: PageRequest) -> Page:
    headers = {"Authorization": f"Bearer {request.options['token']}"}
    with httpx.Client(base_url=request.options["url"], headers=headers, timeout=30) as client:
        names = sorted(name for name in _get(client, "/exports").json() if name >= (request.token or ""))
        if not names:
            return Page([])
        lines = _get(client, f"/exports/{names[0]}").content.splitlines()
    items = [json.loads(line, parse_float=Decimal) for line in lines]
    return Page(items, next=names[1] if len(names) > 1 else None)


def _get(client: httpx.Client, path: str) -> httpx.Response:
    response = client.get(path)
    if response.status_code == 429 or response.is_server_error:
        raise TransientError(f"HTTP {response.status_code}")
    return response.raise_for_status()
