"""PyMySQL, Node's mysql2 and the mariadb client through mysql://, against MariaDB."""

from pathlib import Path

import pymysql
import pytest
from pymysql.constants import CLIENT

from support import run


def connect(port, **options):
    login = {"user": "test", "password": "secret", "database": "shop", "ssl_disabled": "ssl_ca" not in options}
    return pymysql.connect(host="127.0.0.1", port=port, max_allowed_packet=1 << 26, **login | options)


def ask(db, sql, *parameters):
    """The rows of each result, or the error's number."""
    try:
        with db.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            results = [cursor.fetchall()]
            while cursor.nextset():
                results.append(cursor.fetchall())
            return results
    except pymysql.Error as error:
        return error.args[0]


@pytest.fixture
def orders(mariadb_port):
    with connect(mariadb_port, autocommit=True) as direct:
        ask(direct, "create or replace table orders (id int primary key)")
        yield lambda: [id for (id,) in ask(direct, "select id from orders order by id")[0]]


@pytest.fixture
def through(proxy, orders, mariadb_port):
    return lambda *rules, **keys: proxy(f"mysql://127.0.0.1:{mariadb_port}", *rules, **keys)


def node(port, *statements):
    return run("node", Path(__file__).with_name("mysql_client.mjs"), port, *statements, check=True).stdout.split()


def client(port, *flags):
    return run("mariadb", "--no-defaults", "-h127.0.0.1", f"-P{port}", "-utest", "-psecret", "-N", "shop", *flags)


def everything(port, folder):
    (folder / "rows").write_text("1\n2\n")
    with connect(port, client_flag=CLIENT.MULTI_STATEMENTS, local_infile=True) as db:
        db.ping()
        db.select_db("shop")
        statements = [
            "select 1; do 2; select null, ''",
            "nonsense",
            "select 1; select * from missing",
            "create or replace procedure two() begin select 1; select 2; end",
            "call two()",
            "create temporary table t (n int)",
            f"load data local infile '{folder}/rows' into table t",
            "select n from t where n > 5",
            "select seq from seq_1_to_5000",
            "select repeat('x', 17000000), repeat('y', 16777211)",
            f"select length('{'z' * 17_000_000}')",
        ]
        seen = [ask(db, statement) for statement in statements]
    prepared = node(port, "select 1 as a, 'b' as c", "do 1", "nonsense", "select 1 as a, 'b' as c", "call two()")
    return [seen, prepared, client(port, "--skip-ssl", "-e", "select 3; use mysql; select database()").stdout]


@pytest.mark.parametrize("rules", [[], ["delay: 1us", "throttle: 1GiB/s"]], ids=["no rule", "harmless rules"])
def test_drivers_see_no_difference(through, mariadb_port, tmp_path, rules):
    tarpit = through(*rules)
    assert everything(tarpit.port, tmp_path) == everything(mariadb_port, tmp_path)
    tarpit.expect("connections_open", 0)
    assert tarpit.metric("connection_errors_total") == 0
    assert tarpit.metric("requests_total", outcome="forwarded") == tarpit.metric("requests_total")
    assert [tarpit.metric("requests_total", code=code) for code in (1064, 1146)] == [1, 1]


@pytest.mark.parametrize(("error", "stored"), [(1213, [3]), (1205, [1, 3])], ids=["deadlock", "lock wait"])
def test_an_error_undoes_what_the_real_one_would(through, orders, error, stored):
    tarpit = through(f"match: {{ sql: '* values (2)', database: shop, user: test }}, respond: {{ error: {error} }}")
    with connect(tarpit.port) as db:
        assert [ask(db, "insert into orders values (%s)", id) for id in (1, 2, 3)] == [[[]], error, [[]]]
        db.commit()
    assert orders() == stored


def test_a_commit_can_fail_or_lose_its_reply(through, orders):
    for id, fault, error, stored in [(1, "respond: 1180", 1180, []), (2, "close: response", 2013, [2])]:
        db = connect(through(f"match: {{ sql: commit }}, {fault}").port)
        ask(db, "insert into orders values (%s)", id)
        assert (ask(db, "COMMIT"), orders()) == (error, stored)


def test_a_prepared_statement_matches_each_time_that_it_runs(through, orders):
    tarpit = through("match: { sql: 'insert *' }, respond: ER_LOCK_DEADLOCK, every: 2")
    insert = "insert into orders select count(*) from orders"
    assert node(tarpit.port, *[insert] * 4) == ['"ok"', "1213", '"ok"', "1213"]
    assert orders() == [0, 1]


def test_what_cannot_be_read_is_relayed_and_tls_is_opened_when_asked(through, ca, identity):
    rule = "match: { sql: select 9 }, respond: 1205"
    tarpit = through(rule)
    assert client(tarpit.port, "--skip-ssl", "--compress", "-e", "select 9").stdout == "9\n"
    assert ask(connect(tarpit.port, ssl_ca=ca.cert, ssl_verify_cert=True), "select 9") == [((9,),)]
    tarpit.expect("connection_errors_total", 2, cause="unread")
    tarpit = through(rule, tls=identity.yaml, upstream_tls={"ca": ca.cert})
    db = connect(tarpit.port, ssl_ca=ca.cert, ssl_verify_cert=True)
    assert ask(db, "select 9") == 1205
    assert ask(db, "show status like 'Ssl_version'")[0][0][1].startswith("TLS")


def test_an_unchanged_client_meets_a_rule(user, orders, mariadb_port):
    script = f"mariadb --no-defaults --skip-ssl -h127.0.0.1 -P{mariadb_port} -utest -psecret -e 'select 9' || :"
    done = user.script(script, "--intercept", "all", "--rule", "match: { sql: select 9 }, respond: 1213")
    assert "ERROR 1213 (40001)" in done.stderr
