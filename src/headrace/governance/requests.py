"""Putting an event into words, and signing them."""

from headrace.governance.book import Book
from headrace.governance.chain import Request, Statement, encode
from headrace.governance.events import Body, new_id
from headrace.governance.signatures import Signer

_VALID_MS = 900_000


def signed(book: Book, body: Body, signer: Signer, now: int, environment: str = "") -> Request:
    statement = Statement(
        id=new_id(),
        body=body,
        environment=environment or book.environment,
        pin=book.pin,
        policy=book.version(),
        seen=book.head,
        deadline=now + _VALID_MS,
    )
    data = encode(statement)
    return Request(data, signer.key, signer.sign(data))


def unsigned(body: Body) -> Request:
    return Request(encode(Statement(id=new_id(), body=body)))
