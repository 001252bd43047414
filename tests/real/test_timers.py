"""Runs each row of docs/timers.md, and shows that the timer which fired is the one that the row names."""

import asyncio
import json
import re
import socket
import ssl
import time
from dataclasses import dataclass

import grpc
import httpx
import pytest

from grpc_service import channel
from servers import SMALL
from support import PATIENCE, ROOT

PAGE = (ROOT / "docs/timers.md").read_text()


@dataclass
class Row:
    rule: str
    settings: dict
    reports: list

    def assert_reported(self, error):
        for report in self.reports:
            assert report in f"{type(error).__name__}: {error}"


def read_table():
    lines = [line.strip("|").split("|") for line in PAGE.splitlines() if line.startswith("|")]
    for timer, *cells in lines[2:]:
        (rule,), _, settings, reports = (re.findall("`(.+?)`", cell) for cell in cells)
        assert settings and reports
        values = {name: json.loads(value) for name, value in (setting.split("=") for setting in settings)}
        yield timer.strip(), Row(rule, values, reports)


ROWS = dict(read_table())
PROOFS = {}


def proves(timer):
    def register(test):
        PROOFS[timer] = test
        return pytest.mark.parametrize("row", [ROWS[timer]], ids=[timer])(test)

    return register


def client(row):
    """Every other timer is set too, far longer, and has an error of its own."""
    return httpx.Client(timeout=httpx.Timeout(PATIENCE, **row.settings), trust_env=False)


def test_every_row_has_a_proof():
    assert list(ROWS) == list(PROOFS)


@proves("Connect")
def test_connect(proxy, nginx, row):
    tarpit = proxy(nginx.http, row.rule)
    with client(row) as http, pytest.raises(httpx.TimeoutException) as raised:
        http.get(tarpit.url())
    row.assert_reported(raised.value)


@proves("TLS handshake")
def test_tls_handshake(proxy, nginx, ca, identity, row):
    tarpit = proxy(nginx.http, row.rule, tls=identity.yaml)
    context = ssl.create_default_context(cafile=ca.cert)
    # The connect succeeds, so the time is spent in the handshake.
    with socket.create_connection(("127.0.0.1", tarpit.port), PATIENCE) as connected:
        handshake = asyncio.open_connection(sock=connected, ssl=context, server_hostname="localhost", **row.settings)
        with pytest.raises(ConnectionAbortedError) as raised:
            asyncio.run(handshake)
    row.assert_reported(raised.value)


@proves("Write")
def test_write(proxy, nginx, row):
    tarpit = proxy(nginx.http, row.rule)
    with client(row) as http, pytest.raises(httpx.TimeoutException) as raised:
        http.put(tarpit.url("/uploads/never"), content=(bytes(64 * 1024) for _ in range(1024)))
    row.assert_reported(raised.value)
    tarpit.expect("faults_total", 1)


@proves("First byte")
def test_first_byte(proxy, nginx, row):
    tarpit = proxy(nginx.http, row.rule)
    with client(row) as http, pytest.raises(httpx.TimeoutException) as raised:
        # With `stream`, this returns as soon as the head has come.
        http.send(http.build_request("GET", tarpit.url("/small")), stream=True)
    row.assert_reported(raised.value)
    # tarpit has measured the client's timer from the outside.
    tarpit.expect("caller_gave_up_seconds_count", 1)
    assert row.settings["read"] / 2 < tarpit.metric("caller_gave_up_seconds_sum") < PATIENCE


@proves("Idle read")
def test_idle_read(proxy, nginx, row):
    tarpit = proxy(nginx.http, row.rule)
    body = b""
    with client(row) as http, http.stream("GET", tarpit.url("/small")) as answer:
        with pytest.raises(httpx.TimeoutException) as raised:
            for piece in answer.iter_raw():
                body += piece
    row.assert_reported(raised.value)
    assert (answer.status_code, body) == (200, SMALL[:1024])


@proves("Total deadline")
def test_total_deadline(proxy, nginx, row):
    tarpit = proxy(nginx.http, row.rule)
    idle, body, arrivals = 1, bytearray(), []

    async def download():
        async with httpx.AsyncClient(timeout=idle, trust_env=False) as http, asyncio.timeout(**row.settings):
            async with http.stream("GET", tarpit.url("/small")) as answer:
                async for piece in answer.aiter_raw():
                    body.extend(piece)
                    arrivals.append(time.monotonic())

    with pytest.raises(TimeoutError) as raised:
        asyncio.run(download())
    row.assert_reported(raised.value)
    assert SMALL.startswith(body)
    assert arrivals[-1] - arrivals[0] > idle


@proves("HTTP/2 keepalive")
def test_http2_keepalive(proxy, grpc_service, row):
    def failure(rule, deadline):
        with channel(proxy(grpc_service.upstream, rule), options=row.settings.items()) as pinging:
            return pinging.unary_unary("/test.Echo/Unary").future(b"", timeout=deadline).exception()

    row.assert_reported(failure(row.rule, PATIENCE))
    # While PINGs are answered, a call outlives the keepalive timer.
    assert failure("hang: request", 2.5).code() == grpc.StatusCode.DEADLINE_EXCEEDED


@proves("TCP keepalive")
def test_tcp_keepalive(proxy, redis_port, row):
    tarpit = proxy(f"tcp://127.0.0.1:{redis_port}")
    with socket.create_connection(("127.0.0.1", tarpit.port), PATIENCE) as connection:
        connection.sendall(b"PING\r\n")
        assert connection.recv(100) == b"+PONG\r\n"
        tarpit.arm(row.rule)
        armed = tarpit.wait_log("armed: outage.*\n")[0]
        tarpit.expect("faults_active", 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in row.settings.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

        if re.search("`(open connections .*?)`", PAGE)[1] in armed:
            with pytest.raises(TimeoutError) as raised:
                connection.recv(100)
            row.assert_reported(raised.value)
        else:
            assert "still ACK" in armed
            connection.sendall(b"PING\r\n")
            connection.settimeout(5)
            with pytest.raises(TimeoutError) as raised:
                connection.recv(100)
            # Python's own timeout has no errno: the kernel's keepalive was satisfied.
            assert raised.value.errno is None
            tarpit.lift()
            assert connection.recv(100) == b"+PONG\r\n"
