"""A real PostgreSQL, and a real Debezium that writes its changes to Kafka. Both are on loopback."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from benchmarks.jvm import java_program
from headrace.config.stack_directory import HOST
from headrace.local.process import free_port
from tests.kafka_workspace import eventually

_HERE = Path(__file__).parent
_SERVER = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "fsync": "off",
    "log_min_messages": "fatal",
}
_QUICK_START = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xmx256m")


class Postgres:
    def __init__(self, programs, port):
        self.port = port
        self._psql = [programs / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-h", HOST, "-p", str(port)]

    def attempt(self, script):
        # Variables such as PGHOSTADDR would send psql to another server.
        variables = {"PGUSER": "postgres", "PGCLIENTENCODING": "UTF8", "PGTZ": "UTC"}
        return subprocess.run(self._psql, input=script, capture_output=True, encoding="utf-8", env=variables)

    def sql(self, script):
        """What psql prints. Each statement outside BEGIN and COMMIT is a transaction."""
        result = self.attempt(script)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def rows(self, query):
        lines = self.sql(f"SELECT to_jsonb(r) FROM ({query}) r").splitlines()
        return [json.loads(line, parse_float=Decimal) for line in lines]


@contextmanager
def postgres():
    """PostgreSQL refuses to run as root. For root it runs as nobody, who cannot enter pytest's folders."""
    with tempfile.TemporaryDirectory(prefix="headrace-postgres-") as name:
        folder, options = Path(name), {"cwd": name, "env": {"LC_ALL": "C"}}
        programs = _programs(folder / "conda")
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        initdb = [
            programs / "initdb",
            "-D",
            "data",
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        database = Postgres(programs, free_port())
        settings = [f"--{name}={value}" for name, value in (_SERVER | {"port": database.port}).items()]
        server = subprocess.Popen([programs / "postgres", "-D", "data", *settings], **options)
        try:
            eventually(lambda: server.poll() is not None or database.attempt("SELECT 1").returncode == 0)
            assert server.poll() is None, "PostgreSQL stopped while starting"
            yield database
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


def _programs(prefix):
    """The folder of initdb, postgres and psql: from PATH, else installed from conda-forge under `prefix`."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    subprocess.run([sys.executable, "-m", "headrace.local.conda", "postgresql 17.*", prefix], check=True)
    return prefix / "bin"


class Debezium:
    """One process with a connector for each of `connectors`, a map from topic prefix to more settings."""

    def __init__(self, folder, database, bootstrap, connectors):
        folder.mkdir()
        self._folder, self._log, self._process = folder, folder / "output.log", None
        self._connectors = {
            prefix: {
                "name": prefix,
                "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
                "database.hostname": HOST,
                "database.port": database.port,
                "database.user": "postgres",
                "database.dbname": "postgres",
                "plugin.name": "pgoutput",
                "slot.name": f"slot{number}",
                "publication.name": f"publication{number}",
                "topic.prefix": prefix,
                "topic.creation.default.partitions": 3,
                "offset.storage.file.filename": folder / f"{prefix}.offsets",
                "heartbeat.interval.ms": 200,
                "poll.interval.ms": 50,
                "producer.bootstrap.servers": bootstrap,
                **settings,
            }
            for number, (prefix, settings) in enumerate(connectors.items())
        }

    def start(self, flush_interval_ms):
        """What it sends after it last stored its offsets, it sends again after the next start."""
        files = {self._folder / f"{prefix}.properties": own for prefix, own in self._connectors.items()}
        for file, settings in files.items():
            settings["offset.flush.interval.ms"] = flush_interval_ms
            file.write_text(
                "".join(f"{name}={value}\n" for name, value in settings.items()), encoding="utf-8"
            )
        command = java_program(_HERE / "DebeziumToKafka.java", _HERE / "debezium.txt", _QUICK_START)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*command, *files], stdin=subprocess.PIPE, stdout=log, stderr=log
            )

    def kill(self):
        """With SIGKILL."""
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def is_past_snapshot(self):
        """Whether each stored offset is one of streaming, so that no later start takes another snapshot."""
        files = [settings["offset.storage.file.filename"] for settings in self._connectors.values()]
        return all(file.exists() and b"lsn_commit" in file.read_bytes() for file in files)

    def wait_for(self, probe):
        """As `eventually`, but fails with the log as soon as a connector stops."""

        def while_running():
            assert self._process.poll() is None, self._log.read_text()[-4000:]
            return probe()

        return eventually(while_running)
