"""Real drivers and a real server through postgres://. After each fault, the server's own data is checked."""

import asyncio
import threading
import time
from pathlib import Path

import asyncpg
import psycopg
import pytest

from recording_servers import JVM, javac
from support import ROOT, Tarpit, run

JARS = [f"/usr/share/java/{name}.jar" for name in ("HikariCP", "postgresql", "slf4j-api", "slf4j-nop")]


def connect(port, **options):
    defaults = {"user": "test", "dbname": "postgres", "sslmode": "disable", "autocommit": True}
    return psycopg.connect(host="127.0.0.1", port=port, **defaults | options)


@pytest.fixture
def server(postgres_port):
    with connect(postgres_port) as direct:
        direct.execute("drop table if exists orders; create table orders (id int primary key)")
        direct.execute("drop role if exists scram; create role scram login superuser password 'secret'")
        direct.orders = lambda: [id for (id,) in direct.execute("select id from orders order by id")]
        yield direct


@pytest.fixture
def through(proxy, server, postgres_port):
    return lambda *rules, **keys: proxy(f"postgres://127.0.0.1:{postgres_port}", *rules, **keys)


def state_of(action):
    try:
        action()
    except psycopg.Error as error:
        return error.sqlstate or "lost"
    return "ok"


def everything(port):
    """What a driver sees of each part of the protocol."""
    with connect(port) as db:
        notices = []
        db.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        seen = [db.execute("select 1; select 2").fetchall(), db.execute("").statusmessage]
        seen += [db.execute("select %s::int", [n], prepare=True).fetchall() for n in range(3)]
        seen += [state_of(lambda: db.execute("select 1/%s", [0])), state_of(lambda: db.execute("nonsense %s", [0]))]
        seen += [db.execute("select length(%s::text), repeat('x', 3000000)", ["y" * 3_000_000]).fetchall()]
        db.execute("create temp table t (n int); do $$ begin raise notice 'hello'; end $$")
        with db.cursor().copy("copy t from stdin") as copy:
            for n in range(20_000):
                copy.write_row([n])
        with pytest.raises(psycopg.DataError), db.cursor().copy("copy t from stdin") as copy:
            copy.write_row(["not a number"])
        with db.cursor().copy("copy t to stdout") as copy:
            seen += [sum(map(len, copy))]
        with pytest.raises(psycopg.DataError), db.pipeline():
            for n in (1, 0, 2):
                db.execute("insert into t values (1/%s)", [n])
        with db.pipeline():
            cursors = [db.execute("select %s::int", [n]) for n in range(500)]
        with db.transaction(), db.cursor("named") as cursor:
            seen += [len(cursor.execute("select * from t").fetchmany(150))]
        db.execute("listen news; notify news, 'extra'")
        return [*seen, [cursor.fetchone() for cursor in cursors], notices, next(db.notifies(timeout=5)).payload]


async def everything_by_asyncpg(port):
    db = await asyncpg.connect(host="127.0.0.1", port=port, user="test", database="postgres", ssl=False)
    await db.execute("create temp table t (n int)")
    await db.executemany("insert into t values ($1)", [(n,) for n in range(1000)])
    await db.copy_records_to_table("t", records=[(n,) for n in range(1000)])
    async with db.transaction():
        seen = [row["n"] async for row in db.cursor("select n from t", prefetch=70)]
    with pytest.raises(TimeoutError):
        await db.execute("select pg_sleep(10)", timeout=0.2)
    seen.append(await db.fetchval("select $1::int", 7))
    await db.close()
    return seen


@pytest.mark.parametrize("rules", [[], ["delay: 1us", "throttle: 1GiB/s"]], ids=["no rule", "harmless rules"])
def test_drivers_see_no_difference(through, postgres_port, rules):
    tarpit = through(*rules)
    assert everything(tarpit.port) == everything(postgres_port)
    assert asyncio.run(everything_by_asyncpg(tarpit.port)) == asyncio.run(everything_by_asyncpg(postgres_port))
    tarpit.expect("connections_open", 0)
    assert tarpit.metric("connection_errors_total") == 0
    assert tarpit.metric("requests_total", outcome="forwarded") == tarpit.metric("requests_total")
    assert [tarpit.metric("requests_total", code=code) for code in ("22012", "42601", "57014")] == [2, 1, 1]


@pytest.mark.parametrize("mode", ["simple", "extended", "prepared"])
def test_pgbench_runs_and_each_statement_is_counted(through, postgres_port, mode):
    common = ["-h", "127.0.0.1", "-U", "test", "postgres"]
    run("pgbench", "-iq", "-p", postgres_port, *common, check=True)
    tarpit = through("name: end, match: { sql: END }, delay: 1us")
    flags = ["-n", "-c4", "-t50", "-M", mode, "-p", tarpit.port]
    assert "processed: 200/200" in run("pgbench", *flags, *common, env={"PGSSLMODE": "disable"}, check=True).stdout
    assert tarpit.metric("faults_total", rule="end") == 200
    # Seven for each transaction, and two that pgbench asks first.
    tarpit.expect("requests_total", 200 * 7 + 2, code="ok")


def test_a_lost_commit_reply_has_committed(through, server):
    tarpit = through("match: { sql: COMMIT }, close: response")
    with connect(tarpit.port, autocommit=False) as db:
        db.execute("insert into orders values (1)")
        assert state_of(db.commit) == "lost"
    assert server.orders() == [1]
    tarpit.arm("match: { sql: COMMIT }, close: request")
    with connect(tarpit.port, autocommit=False) as db:
        db.execute("insert into orders values (2)")
        assert state_of(db.commit) == "lost"
    assert server.orders() == [1]


@pytest.mark.parametrize("parameters", [None, [1]], ids=["simple", "extended"])
def test_an_injected_error_aborts_the_real_transaction(through, server, parameters):
    tarpit = through("match: { sql: 'update *' }, respond: { error: serialization_failure }, first: 1")
    update = "/* a */ UPDATE\n orders set id = id + " + ("%s" if parameters else "1")
    with connect(tarpit.port, autocommit=False) as db:
        db.execute("insert into orders values (1)")
        assert state_of(lambda: db.execute(update, parameters)) == "40001"
        assert state_of(lambda: db.execute("select 1")) == "25P02"
        db.commit()
        assert server.orders() == []
        db.execute("insert into orders values (5)")
        db.execute(update, parameters)
    assert server.orders() == [6]
    assert tarpit.metric("requests_total", outcome="injected", code="40001") == 1


def test_a_failed_commit_leaves_no_transaction_and_a_fatal_error_no_connection(through, server):
    tarpit = through("match: { sql: commit }, respond: 40001", "match: { sql: select 9 }, respond: admin_shutdown")
    with connect(tarpit.port, autocommit=False) as db:
        db.execute("insert into orders values (1)")
        assert state_of(db.commit) == "40001"
        assert (db.info.transaction_status.name, db.execute("select count(*) from orders").fetchone()) == ("IDLE", (0,))
        assert (state_of(lambda: db.execute("select 9")), db.broken) == ("57P01", True)


def test_an_error_in_a_pipeline_skips_the_rest_of_it(through, server):
    tarpit = through("match: { sql: 'insert *' }, respond: 23505, every: 3")
    with connect(tarpit.port) as db:
        with pytest.raises(psycopg.errors.UniqueViolation), db.pipeline():
            for n in range(5):
                db.execute("insert into orders values (%s)", [n])
        assert (server.orders(), db.execute("select 1").fetchone()) == ([], (1,))


@pytest.mark.parametrize(
    ("rule", "state", "is_stored"),
    [
        ("match: { sql: commit }, close: response", "08006", True),
        ("match: { sql: commit }, respond: 40001", "40001", False),
        ("match: { sql: 'insert into orders *' }, respond: 40P01", "40P01", False),
    ],
)
def test_pgjdbc_meets_a_fault_after_it_has_begun_to_send_only_names(through, server, tmp_path, rule, state, is_stored):
    tarpit = through(f"{rule}, every: 10", tls="auto")
    javac(Path(__file__).with_name("PooledOrders.java"), tmp_path, "-cp", ":".join(JARS))
    url = f"jdbc:postgresql://127.0.0.1:{tarpit.port}/postgres?user=scram&password=secret"
    done = run("java", *JVM, "-cp", ":".join([*JARS, str(tmp_path)]), "PooledOrders", url, check=True)
    assert done.stdout.split() == ["ok"] * 9 + [state, "ok", "ok"]
    assert server.orders() == [id for id in range(1, 13) if is_stored or id != 10]


def test_one_statement_is_slow_and_can_be_cancelled(through, server):
    tarpit = through("match: { sql: '*into orders*', user: test, database: postgres }, delay: 15s")
    with connect(tarpit.port) as db:
        db.execute("select 1")
        threading.Thread(target=lambda: (tarpit.expect("faults_active", 1), db.cancel())).start()
        assert state_of(lambda: db.execute("insert into orders values (%s)", [1])) == "57014"
        assert (db.execute("select 2").fetchone(), server.orders()) == ((2,), [])


def test_a_hung_statement_runs_once_lifted_and_a_timeout_ends_one(through, server):
    tarpit = through("match: { sql: 'insert *' }, hang: request")
    with connect(tarpit.port) as db:
        threading.Thread(target=lambda: (tarpit.expect("faults_active", 1), tarpit.lift())).start()
        db.execute("insert into orders values (1)")
    tarpit = through("match: { sql: 'insert *' }, hang: request", guards=[{"timeout": "300ms"}])
    with connect(tarpit.port) as db:
        time.sleep(0.5)
        assert (tarpit.metric("in_flight"), db.execute("select 1").fetchone()) == (0, (1,))
        assert state_of(lambda: db.execute("insert into orders values (2)")) == "lost"
    assert (server.orders(), tarpit.metric("requests_total", outcome="guarded")) == ([1], 1)


@pytest.mark.parametrize("mode", ["prefer", "require", "verify-full"])
def test_tls_is_relayed_as_it_is_and_tarpit_says_so(through, ca, mode):
    tarpit = through("match: { sql: 'select *' }, respond: 40001")
    options = {"user": "scram", "password": "secret", "channel_binding": "require", "sslrootcert": ca.cert}
    with connect(tarpit.port, sslmode=mode, **options) as db:
        assert db.execute("select ssl from pg_stat_ssl where pid = pg_backend_pid()").fetchone() == (True,)
    tarpit.wait_log("relayed as raw TCP.*tls: auto")
    assert "since it is encrypted" in run(tarpit.child.args[0], "status", "--admin", tarpit.ports["admin"]).stdout


def test_tls_is_opened_on_either_leg_or_both_when_asked(through, ca):
    verified = {"upstream_tls": {"ca": ca.cert}}
    for keys, options, is_encrypted in [
        ({"tls": "auto"}, {"sslmode": "require"}, False),
        (verified, {"sslmode": "prefer"}, True),
        ({"tls": "auto", **verified}, {"sslmode": "require", "channel_binding": "disable"}, True),
    ]:
        tarpit = through("match: { sql: 'select 9' }, respond: 40001", **keys)
        with connect(tarpit.port, user="scram", password="secret", **options) as db:
            assert db.execute("select ssl from pg_stat_ssl where pid = pg_backend_pid()").fetchone() == (is_encrypted,)
            assert state_of(lambda db=db: db.execute("select 9")) == "40001"
    assert state_of(lambda: connect(through(**verified).port, sslmode="require")) == "lost"


def test_an_unchanged_psql_meets_a_rule_on_sql(user, server, postgres_port):
    psql = f"psql -h 127.0.0.1 -p {postgres_port} -U scram -At -c 'select 7' -c \"select 'private', 8\" postgres"
    flags = ["--intercept", "all", "--tls", "--log-exchanges", "--rule", "match: { sql: '*, 8' }, respond: 57014"]
    done = user.script(f"{psql} || :", *flags, env={"PGPASSWORD": "secret"})
    assert done.stdout.startswith("7\n\n") and "ERROR:  query_canceled (injected by tarpit" in done.stderr
    assert 'command="select ?, ?"' in done.stderr and "private" not in done.stderr


def test_a_large_result_streams_in_bounded_memory(through):
    tarpit = through("throttle: 10GiB/s")
    with (
        connect(tarpit.port) as db,
        db.cursor().copy("copy (select repeat('x', 50000000) from generate_series(1, 4)) to stdout") as rows,
    ):
        assert sum(map(len, rows)) == 200_000_004
    peak = Path(f"/proc/{tarpit.child.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak) < 45_000


def ready_file(cleanup, folder, name, port, *shortened):
    text = (ROOT / f"rules/{name}.yaml").read_text().replace("localhost:5432", f"127.0.0.1:{port}")
    text = "\n".join("    listen: 0" if "listen:" in line else line for line in text.splitlines())
    for long, short in shortened:
        assert long in text
        text = text.replace(long, short)
    return cleanup.enter_context(Tarpit(folder / name, text))


def test_the_ready_files_do_what_they_say(cleanup, tmp_path, server, postgres_port):
    def connect_to(*file):
        port = ready_file(cleanup, tmp_path, file[0], postgres_port, *file[1:]).port
        return port, cleanup.enter_context(connect(port, sslmode="prefer"))

    _, db = connect_to("lost-commit-reply")
    assert (state_of(lambda: db.execute("begin; insert into orders values (1); commit")), server.orders()) == (
        "lost",
        [1],
    )
    _, db = connect_to("serialization-failures")
    assert {state_of(lambda: db.execute("update orders set id = 2")) for _ in range(100)} == {"ok", "40001"}
    _, db = connect_to("slow-query", ("2s", "300ms"))
    began = time.monotonic()
    db.execute("select * from orders")
    assert time.monotonic() - began >= 0.3
    port, db = connect_to("failover", ("start: 30s", "start: 2s"))
    time.sleep(2)
    assert connect(port).execute("select 1").fetchone() == (1,)
    db.pgconn.send_query(b"select 1")
    time.sleep(0.3)
    db.pgconn.consume_input()
    assert db.pgconn.is_busy()
    db.close()
