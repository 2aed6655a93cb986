import functools
import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jgo.maven
import pytest

from headrace.core.errors import Refused, Unreachable
from headrace.local import downloads
from headrace.local.downloads import Jar, download


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "user_cache_path", lambda name: tmp_path / name)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a jar into a Maven repository on loopback."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    repositories = {"test": f"http://127.0.0.1:{server.server_port}"}
    monkeypatch.setattr(
        jgo.maven, "MavenContext", functools.partial(jgo.maven.MavenContext, remote_repos=repositories)
    )

    def publish(name, content):
        jar = Jar(hashlib.sha256(content).hexdigest(), "group", name, "1")
        directory = tmp_path / "served" / "group" / name / "1"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / jar.file).write_bytes(content)
        return jar

    yield publish
    server.shutdown()
    server.server_close()


def test_a_download_shows_progress_on_stderr_alone(publish, tmp_path, capsys):
    download([publish("a", b"one")], tmp_path, "Kafka")
    assert (tmp_path / "a-1.jar").read_bytes() == b"one"
    out, err = capsys.readouterr()
    assert out == ""
    assert "Downloading Kafka" in err


def test_a_jar_with_another_checksum_is_never_kept(publish, tmp_path):
    jar = publish("a", b"one")
    publish("a", b"on")
    with pytest.raises(Refused, match=r"a-1\.jar .* SHA-256"):
        download([jar], tmp_path, "Kafka")
    assert not (tmp_path / jar.file).exists()
    download([publish("a", b"one")], tmp_path, "Kafka")
    assert (tmp_path / jar.file).read_bytes() == b"one"


def test_a_jar_that_is_not_served_is_an_outage(publish, tmp_path):
    with pytest.raises(Unreachable, match=r"cannot download absent-1\.jar"):
        download([Jar("", "group", "absent", "1")], tmp_path, "Kafka")


def test_an_interrupted_download_is_tried_again(cache):
    def interrupted(directory):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        downloads.cached("tool", interrupted)
    assert (downloads.cached("tool", lambda directory: (directory / "bin").touch()) / "bin").exists()


def test_two_commands_at_once_download_once(cache):
    fills = []

    def fill(directory):
        time.sleep(0.2)
        fills.append(directory)

    with ThreadPoolExecutor() as pool:
        directories = list(pool.map(lambda _: downloads.cached("tool", fill), range(2)))
    assert directories == fills * 2


@pytest.mark.parametrize(
    ("says", "fit"),
    [
        ('openjdk version "17.0.15" 2025-04-15', True),
        ('openjdk version "25" 2025-09-16', True),
        ('openjdk version "11.0.2" 2019-01-15', False),
        ('java version "1.8.0_402"', False),
        ("Unable to locate a Java Runtime.", False),
    ],
)
def test_java_on_path_is_used_only_if_it_is_new_enough(tmp_path, monkeypatch, says, fit):
    stub = tmp_path / "java"
    stub.write_text(f"#!/bin/sh\necho '{says}' >&2\n")
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(downloads, "cached", lambda name, fill: tmp_path / name)
    assert downloads.java() == (stub if fit else tmp_path / "openjdk-21/lib/jvm/bin/java")
