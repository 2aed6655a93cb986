"""Finds the rows that slide back over a page's edge when an earlier row is edited or deleted."""

from collections.abc import Set
from dataclasses import replace

from headrace.connectors.api import Api, Fetched
from headrace.connectors.errors import TokenExpired
from headrace.connectors.page import PageRequest
from headrace.connectors.paging import PAGERS

_MOST_STEPS = 20
#: In another order, no known row may mean that the API's order or its rows differ at every request.
_MOST_STEPS_UNORDERED = 3


def fetch_with_seam(api: Api, request: PageRequest, known: Set[int], width: int) -> Fetched:
    """The page, and before it the rows since the last `known` one. `width` rows are known to fit a page.

    In an oldest-first list rows only ever slide backwards, so reading backwards passes over none.
    """
    page, paging, token = api.fetch(request), api.connector.paging, request.token
    if not (paging and known) or token is None or any(item.digest in known for item in page.items):
        return page
    pager, items = PAGERS[paging.style](paging, api.connector.id), page.items
    width = max(width, len(items), 1)
    by_age = api.connector.is_oldest_first
    for _ in range(_MOST_STEPS if by_age else _MOST_STEPS_UNORDERED):
        token = pager.before(token, width)
        earlier = api.fetch(replace(request, token=token)).items
        seam = max((place for place, item in enumerate(earlier, 1) if item.digest in known), default=0)
        slid = {item.id for item in earlier[seam:]} - {None}
        items = earlier[seam:] + [item for item in items if item.id not in slid]
        if seam or (token is None and by_age):
            return replace(page, items=items)
        if token is None:
            break
        width = max(width, len(earlier))
    if not by_age:
        return page
    raise TokenExpired(f"the rows have moved by over {_MOST_STEPS} pages; the walk must start again")
