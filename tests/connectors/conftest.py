from contextlib import ExitStack

import pytest

from tests.connectors import quakes
from tests.connectors.loopback import Loopback

#: For each real API: the fixture that serves it, and the rest of a connector's file.
QUAKE_APIS = {
    "datasette": ("datasette_url", "/quakes/quakes.json", "rows", "{style: next_url, path: next_url}"),
    "datasette-token": (
        "datasette_url",
        "/quakes/quakes.json?_shape=objects&_sort_desc=time",
        "rows",
        "{style: token, path: next, param: _next, size: 50, sizeParam: _size}",
    ),
    "datasette-link": ("datasette_url", "/quakes/quakes.json?_shape=array", "$", "{style: link_header}"),
    "django-cursor": ("django_url", "/cursor/", "results", "{style: next_url, path: next}"),
    "django-offset": ("django_url", "/offset/", "results", "{style: offset, size: 500}"),
    "django-pages": ("django_url", "/pages/", "results", "{style: page_number}"),
}


@pytest.fixture
def serve():
    """Starts a Loopback server that answers with the given function."""
    with ExitStack() as stack:

        def start(answer, tls=None):
            server = Loopback(answer, tls)
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture(scope="session")
def quake_rows():
    return quakes.quake_rows()


@pytest.fixture(scope="session")
def quake_database(tmp_path_factory, quake_rows):
    path = tmp_path_factory.mktemp("quakes") / "quakes.db"
    quakes.write_database(path, quake_rows)
    return path


@pytest.fixture(scope="session")
def datasette_url(quake_database):
    with quakes.datasette(quake_database) as url:
        yield url


@pytest.fixture(scope="session")
def django_url(quake_database):
    with quakes.django(quake_database) as url:
        yield url


@pytest.fixture(params=QUAKE_APIS)
def quake_api(request, quake_rows):
    """Each real API in turn. Parametrize it indirectly to choose some."""
    server, path, items, paging = QUAKE_APIS[request.param]
    url = request.getfixturevalue(server) + path
    return quakes.QuakeApi(f"stream: quakes\nurl: {url}\nitems: {items}\npaging: {paging}\n", quake_rows)
