import json
import threading

import pytest
from click.testing import CliRunner

from headrace.cli.main import main
from headrace.config.settings import load_environment
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError, Unreachable
from headrace.ops.worker.run import run

PROD = """\
[env.prod]
bootstrap = "one:9092, two:9092"
registry = "https://registry.example"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="prod"):
        (tmp_path / "headrace.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_environment(tmp_path, name)

    return load


def test_an_environment_needs_only_brokers_and_a_registry(load):
    env = load(PROD)
    assert (env.name, env.bootstrap, env.registry.url) == (
        "prod",
        "one:9092,two:9092",
        "https://registry.example",
    )
    assert (env.redis, env.prefix, env.kafka, env.registry.options) == (None, "", {}, {})


def test_checking_client_settings_prints_nothing(load, capfd):
    load(PROD + 'kafka = { fetch.min.bytes = 5, linger.ms = 1, debug = "conf" }')
    assert capfd.readouterr() == ("", "")


def test_only_the_monitor_needs_the_secret_of_a_webhook(load, tmp_path):
    env = load(PROD + 'alerts = {webhook = "${UNSET_HOOK}"}')
    with pytest.raises(ConfigError, match=r"headrace.toml:4: .* UNSET_HOOK is not set"):
        run(Workspace(tmp_path), env, threading.Event())


def test_brokers_may_be_a_list(load):
    assert load(PROD.replace('"one:9092, two:9092"', '["one:9092", "two:9092"]')) == load(PROD)


def test_dotted_keys_work_quoted_or_not(load):
    env = load(
        PROD + 'kafka.client.rack = "a"\nconsumer = { "fetch.min.bytes" = 5, check.crcs = true }\n'
        "[env.prod.producer]\nlinger.ms = 0.5\n"
    )
    assert env.kafka == {"client.rack": "a"}
    assert env.consumer == {"fetch.min.bytes": 5, "check.crcs": True}
    assert env.producer == {"linger.ms": 0.5}


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf" + PROD.encode(), PROD.replace("\n", "\r\n"), PROD.strip()])
def test_a_file_loads_however_an_editor_saved_it(load, saved):
    assert load(saved) == load(PROD)


def test_variables_are_filled_in_once_and_stay_text(load, monkeypatch):
    monkeypatch.setenv("TEAM", 'a"\\1${OTHER}')
    env = load(PROD + 'kafka.client.rack = "${TEAM}/$TEAM/$${TEAM}"')
    assert env.kafka == {"client.rack": 'a"\\1${OTHER}/$TEAM/${TEAM}'}


def test_another_environments_variables_need_not_be_set(load):
    assert load(PROD + '[env.other]\nbootstrap = "${NOT_SET}"').name == "prod"


def test_a_login_in_the_registrys_url_is_taken_out_of_it(load):
    registry = load(PROD.replace("https://", "https://me:p%40ss@")).registry
    assert registry.url == "https://registry.example"
    assert registry.options == {"basic.auth.user.info": "me:p@ss"}


def test_the_registrys_files_are_found_from_the_workspace(load, tmp_path):
    for name in ("ca.pem", "me.pem", "me.key"):
        (tmp_path / name).touch()
    table = '{ url = "https://r", ca = "ca.pem", certificate = "me.pem", key = "me.key", key_password = "x" }'
    assert load(PROD.replace('"https://registry.example"', table)).registry.options == {
        "ssl.ca.location": str(tmp_path / "ca.pem"),
        "ssl.certificate.location": str(tmp_path / "me.pem"),
        "ssl.key.location": str(tmp_path / "me.key"),
        "ssl.key.password": "x",
    }


@pytest.mark.parametrize(
    ("added", "line", "says"),
    [
        ('\nprefx = "a."', 5, "unknown key env.prod.prefx; did you mean prefix?"),
        ('prefix = "a b"', 4, "letters, digits"),
        ("prefix = 5", 4, "env.prod.prefix"),
        ('prefix = "${NOT_SET}"', 4, "NOT_SET is not set"),
        ('prefix = "${NOT SET}"', 4, "write a variable as ${NAME}"),
        ('redis = "localhost:6379"', 4, "redis://HOST:PORT"),
        ("prefix = a", 4, "not valid TOML"),
        ('prefix = """a', 4, "not valid TOML"),
        ('prefix =\u00a0"a"', 4, "retype the no-break space"),
        ("[envs.test]", 4, "unknown key envs; did you mean env?"),
        ("[env.prod.kafak]", 4, "did you mean kafka?"),
        ("[env.prod.kafka]\nlinger.ms = 1\nlinger.sm = 1", 6, "linger.sm: librdkafka has no such setting"),
        ('[env.prod.kafka]\nlinger.ms = 1\n"linger.ms" = 2', 6, "twice"),
        ('[env.prod.kafka]\nsecurity.protocol = "tls"', 5, "Invalid value"),
        ('[env.prod.kafka]\ndebug = [\n"all",\n]', 5, "must be text"),
        ('[env.prod.kafka]\nssl.ca.location = "absent.pem"', 5, "no such file"),
        ('[env.prod.kafka]\nsecurity.protocol = "sasl_ssl"\nsasl.mechanism = "PLAIN"', 4, "sasl.username"),
        ('[env.prod.kafka]\nbootstrap.servers = "a:1"', 5, "`bootstrap`"),
        ('[env.prod.consumer]\nisolation.level = "read_uncommitted"', 5, "Headrace sets this itself"),
        ("[env.prod.producer]\nacks = 1", 4, "acks"),
    ],
)
def test_a_fault_is_reported_with_its_file_and_line(load, added, line, says):
    with pytest.raises(ConfigError) as raised:
        load(PROD + added)
    assert str(raised.value).startswith(f"headrace.toml:{line}: ")
    assert says in str(raised.value)


def test_a_missing_key_is_reported_at_its_table(load):
    with pytest.raises(ConfigError, match=r"^headrace.toml:2: env.prod.registry is missing"):
        load('# Production\n[env.prod]\nbootstrap = "a:1"\n')


def test_a_file_in_another_encoding_names_the_cause(load):
    with pytest.raises(ConfigError, match=r"headrace.toml:1: .*save the file as UTF-8"):
        load(PROD.encode("utf-16"))


def test_an_unknown_environment_is_refused_with_the_known_ones(load, tmp_path):
    with pytest.raises(ConfigError, match=r"there is no headrace\.toml"):
        load_environment(tmp_path, "prod")
    with pytest.raises(ConfigError, match=r"headrace.toml:1: .*local, prod; did you mean prod\?"):
        load(PROD, "prd")


def test_the_local_environment_takes_no_addresses(load):
    with pytest.raises(ConfigError, match=r"headrace.toml:2: .*another name"):
        load(PROD.replace("prod", "local"), "local")


def test_the_local_environment_is_out_of_reach_until_it_is_up(tmp_path):
    with pytest.raises(Unreachable, match="headrace up"):
        load_environment(tmp_path, "local")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "added",
    [
        'redis = "redis://:${SECRET}@host:port"',
        'redis = "redis://user:${SECRET}/x@host"',
        'redis = "${SECRET}"',
        'prefix = ["${SECRET}"]',
        'password = "${SECRET}"',
        'kafka.sasl.pasword = "${SECRET}"',
        'kafka.security.protocol = "${SECRET}"',
        'kafka.debug = "all,${SECRET}"',
        'kafka = { security.protocol = "sasl_plaintext", sasl.mechanism = "${SECRET}" }',
        'kafka.ssl.key.location = "${SECRET}"',
        "kafka.sasl.password = hunter2",
    ],
)
def test_no_error_shows_a_secret(load, monkeypatch, capfd, added):
    monkeypatch.setenv("SECRET", "hunter2")
    with pytest.raises(ConfigError) as raised:
        load(PROD + added)
    assert "hunter2" not in str(raised.value) + "".join(capfd.readouterr())


def test_neither_env_nor_a_repr_shows_a_secret(load, tmp_path, monkeypatch):
    added = 'redis = "rediss://:hunter2@cache:1/2?password=hunter2"\nkafka.sasl.password = "hunter2"'
    env = load(PROD.replace("https://", "https://me:hunter2@") + added)
    monkeypatch.chdir(tmp_path)
    text, as_json = (CliRunner().invoke(main, ["env", "--env", "prod", *flag]) for flag in ([], ["--json"]))
    assert "hunter2" in env.redis
    assert "hunter2" not in repr(env) + text.output + as_json.output
    assert json.loads(as_json.stdout)["redis"] == "rediss://cache:1/2"
    assert "one:9092,two:9092" in text.output


@pytest.mark.parametrize("command", ["up", "down"])
def test_only_the_local_stack_is_started_and_stopped(load, tmp_path, monkeypatch, command):
    load(PROD)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, [command, "--env", "prod"])
    assert result.exit_code == 2
    assert "are for the local stack" in result.stderr
    assert not (tmp_path / ".headrace").exists()
