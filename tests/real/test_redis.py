"""redis-py through redis://, in RESP2 and RESP3."""

import socket
import threading

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from support import PATIENCE, ROOT, Tarpit


@pytest.fixture(params=[2, 3], ids=["RESP2", "RESP3"])
def connect(request, cleanup):
    options = {"protocol": request.param, "retry": Retry(NoBackoff(), 0), "socket_timeout": PATIENCE}
    return lambda port: cleanup.enter_context(redis.Redis("127.0.0.1", port, **options))


@pytest.fixture
def server(connect, redis_port):
    direct = connect(redis_port)
    direct.flushall()
    return direct


@pytest.fixture
def through(proxy, server, redis_port):
    return lambda *rules, **keys: proxy(f"redis://127.0.0.1:{redis_port}", *rules, **keys)


def everything(db):
    db.flushall()
    large = b"\r\n" * 1_500_000
    seen = [db.set("large", large), db.get("large") == large, db.get("missing"), db.hset("h", mapping={"a": 1})]
    seen += [
        db.rpush("list", *range(300_000)),
        len(db.lrange("list", 0, -1)),
        db.hgetall("h"),
        db.zadd("z", {"a": 1.5}),
    ]
    seen += [db.zrange("z", 0, -1, withscores=True), db.blpop("empty", 0.05), db.eval("return {1, {2, false}}", 0)]
    for is_transaction in (False, True):
        pipeline = db.pipeline(is_transaction)
        for _ in range(500):
            pipeline.incr("n")
        seen.append(list(map(str, pipeline.incr("h").execute(raise_on_error=False))))
    with db.pubsub() as news:
        news.subscribe("a", "b")
        news.psubscribe("a*")
        seen += [news.get_message(timeout=5) for _ in range(3)]
        db.publish("a", large)
        seen += [news.get_message(timeout=5) for _ in range(2)]
        news.unsubscribe()
        news.punsubscribe("a*", "never")
        seen += [news.get_message(timeout=5)["data"] for _ in range(3)]
    return seen


@pytest.mark.parametrize("rules", [[], ["delay: 1us", "throttle: 1GiB/s"]], ids=["no rule", "harmless rules"])
def test_the_driver_sees_no_difference(through, connect, server, rules):
    tarpit = through(*rules)
    assert everything(connect(tarpit.port)) == everything(server)
    tarpit.expect("in_flight", 0)
    assert tarpit.metric("connection_errors_total") == 0
    assert tarpit.metric("requests_total", code="WRONGTYPE") == 1


def test_each_command_of_a_pipeline_is_counted_and_faulted_in_its_place(through, connect, server):
    tarpit = through(
        "match: { command: set, key: 'bad:*' }, respond: { error: OOM }",
        "match: { key: 'slow' }, delay: { by: 100ms, at: response }",
    )
    db = connect(tarpit.port)
    db.ping()
    before, pipeline = tarpit.metric("requests_total"), db.pipeline(False)
    for _ in range(300):
        pipeline.incr("n")
    results = pipeline.set("bad:1", 1).get("slow").set("good", 2).get("good").execute(raise_on_error=False)
    assert results[:300] == list(range(1, 301))
    assert [type(results[300]), *results[301:]] == [redis.OutOfMemoryError, None, True, b"2"]
    assert sorted(server.keys()) == [b"good", b"n"]
    assert tarpit.metric("requests_total") - before == 304 == tarpit.metric("request_duration_seconds_count") - before


@pytest.mark.parametrize("command", ["set", "exec"])
def test_an_error_in_a_transaction_discards_it(through, connect, server, command):
    db = connect(through(f"match: {{ command: {command} }}, respond: READONLY, first: 1").port)
    with pytest.raises(redis.ReadOnlyError):
        db.pipeline().incr("a").set("b", 1).execute()
    assert (server.keys(), db.incr("a")) == ([], 1)


def test_a_lost_reply_has_done_its_work_and_those_before_it_arrive(through, server):
    tarpit = through("match: { key: b }, close: response")
    with socket.create_connection(("127.0.0.1", tarpit.port), PATIENCE) as inline:
        inline.sendall(b"incr a\r\n\r\nINCR b\n")
        assert inline.makefile("rb").read() == b":1\r\n"
    assert server.get("b") == b"1"


def test_waiting_on_purpose_is_not_stuck_and_is_not_timed_out(through, connect, server):
    tarpit = through(guards=[{"timeout": "300ms"}])
    with connect(tarpit.port).pubsub() as news:
        news.subscribe("a")
        threading.Timer(1.2, server.rpush, ["jobs", "job"]).start()
        watch = threading.Timer(0.8, lambda: seen.append(tarpit.metric("oldest_in_flight_seconds")))
        seen = [watch.start()]
        assert connect(tarpit.port).blpop("jobs")[1] == b"job"
        server.publish("a", "late")
        assert [news.get_message(timeout=5)["data"] for _ in range(2)] == [1, b"late"]
    assert (seen[1], tarpit.metric("requests_total", outcome="guarded")) == (0, 0)


def test_monitor_turns_the_connection_into_raw_tcp(through, connect, server):
    tarpit = through()
    with connect(tarpit.port).monitor() as monitor:
        server.get("watched")
        assert monitor.next_command()["command"] == "GET watched"
    assert tarpit.metric("connection_errors_total", cause="unread") == 1


def test_the_ready_file_makes_the_server_read_only(cleanup, tmp_path, connect, server, redis_port):
    text = (ROOT / "rules/read-only-redis.yaml").read_text().replace("localhost:6379", f"127.0.0.1:{redis_port}")
    db = connect(cleanup.enter_context(Tarpit(tmp_path / "tarpit", text.replace("listen: 6380", "listen: 0"))).port)
    with pytest.raises(redis.ReadOnlyError):
        db.set("a", 1)
    assert db.get("a") is None
