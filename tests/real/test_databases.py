"""psql and redis-cli through tcp://."""

import subprocess
import time
import uuid
from dataclasses import dataclass

import pytest

from servers import LARGE
from support import run, wait_for


@dataclass
class Database:
    port: int
    client: list
    # A command that prints its argument in a form that the command's own text lacks.
    echo: str

    @property
    def upstream(self):
        return f"tcp://127.0.0.1:{self.port}"

    def ask(self, port, command, **options):
        return run(*self.client, "-p", port, input=command + "\n", **options)


@pytest.fixture
def postgres(postgres_port):
    client = ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-h", "127.0.0.1", "-U", "test", "-d", "postgres"]
    return Database(postgres_port, client, "select '{}' || '!';")


@pytest.fixture
def redis(redis_port):
    client = ["redis-cli", "-h", "127.0.0.1"]
    return Database(redis_port, client, "eval \"return '{}' .. '!'\" 0")


@pytest.fixture(params=["postgres", "redis"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def connect(spawn):
    """Opens a client's session, which has had one answer and is now idle."""

    def session(database, tarpit):
        client = spawn(*database.client, "-p", tarpit.port, stdin=subprocess.PIPE)
        client.send(database.echo.format("connected"))
        client.wait_log("connected!")
        return client

    return session


@pytest.mark.parametrize(("mode", "encrypted"), [("disable", "f"), ("require", "t")])
def test_postgres_passes_intact(proxy, postgres, mode, encrypted):
    tarpit = proxy(postgres.upstream)
    rows = "".join(f"{n}\n" for n in range(50_000))
    script = f"create temp table t (n int); copy t from stdin;\n{rows}\\.\nselect n from t order by n;"
    script += "select ssl from pg_stat_ssl where pid = pg_backend_pid();"
    output = postgres.ask(tarpit.port, script, env={"PGSSLMODE": mode}, check=True).stdout
    assert output.split() == [*rows.split(), encrypted]


def test_redis_passes_intact(proxy, redis):
    client = [*redis.client, "-p", proxy(redis.upstream).port]
    assert run(*client, "-x", "set", "large", input=LARGE, text=False).stdout == b"OK\n"
    assert run(*client, "get", "large", text=False).stdout == LARGE + b"\n"
    assert "errors: 0, replies: 5000" in run(*client, "--pipe", input="incr n\r\n" * 5000).stdout


def test_an_idle_connection_is_not_in_flight(proxy, database, connect):
    tarpit = proxy(database.upstream)
    client = connect(database, tarpit)
    tarpit.expect("in_flight", 0)
    assert tarpit.metric("connections_open") == 1
    assert tarpit.metric("oldest_in_flight_seconds") == 0
    assert tarpit.metric("blocked_seconds_total") == tarpit.metric("blocked_seconds_total")
    assert client.wait() == 0
    tarpit.expect("connections_open", 0)
    assert tarpit.metric("requests_total", outcome="abandoned") == 0
    assert tarpit.metric("requests_total", outcome="upstream_error") == 0


def test_a_delay_applies_to_each_turn_of_an_open_connection(proxy, database, connect):
    tarpit = proxy(database.upstream)
    client = connect(database, tarpit)
    tarpit.arm("delay: 200ms")
    for word in ("first", "second"):
        start = time.monotonic()
        client.send(database.echo.format(word))
        client.wait_log(f"{word}!")
        assert time.monotonic() - start >= 0.2


@pytest.mark.parametrize("stage", ["request", "response"])
def test_a_hung_query_is_answered_once_lifted(proxy, database, connect, stage):
    tarpit = proxy(database.upstream)
    client = connect(database, tarpit)
    tarpit.arm(f"hang: {stage}")
    client.send(database.echo.format("held"))
    wait_for(lambda: tarpit.metric("oldest_in_flight_seconds") >= 0.3, "the query to age")
    assert tarpit.metric("in_flight") == 1
    assert "held!" not in client.log
    tarpit.lift()
    client.wait_log("held!")
    assert client.wait() == 0


def test_a_reset_ends_a_psql_session(proxy, postgres, connect):
    tarpit = proxy(postgres.upstream)
    client = connect(postgres, tarpit)
    tarpit.arm("reset: request")
    client.send("select 1;")
    assert client.wait() == 2
    assert "server closed the connection unexpectedly" in client.log
    tarpit.expect("requests_total", 1, outcome="injected")


@pytest.mark.parametrize(
    ("rule", "error", "stored"),
    [
        ("reset: request", "Connection reset by peer", "0"),
        ("reset: response", "Connection reset by peer", "1"),
        ("close: response", "Server closed the connection", "1"),
    ],
)
def test_the_stage_decides_whether_redis_did_the_work(proxy, redis, rule, error, stored):
    key = uuid.uuid4()
    done = run(*redis.client, "-p", proxy(redis.upstream, rule).port, "set", key, "value")
    assert done.returncode == 1
    assert error in done.stderr
    assert redis.ask(redis.port, f"exists {key}").stdout.strip() == stored
