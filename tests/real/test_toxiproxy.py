"""Toxiproxy's Node and Python clients, unchanged, and what their toxics do to traffic with nginx."""

import json
import socket
import time
from dataclasses import dataclass
from functools import partial

import pytest
from toxiproxy import Toxiproxy
from toxiproxy.api import APIConsumer
from toxiproxy.exceptions import InvalidToxic, NotFound, ProxyExists

from servers import HELLO, SMALL
from support import PATIENCE, ROOT, TARPIT, accepts, free_ports, run


class Refused(Exception):
    """A client reported an error. The argument is the HTTP status."""


class NodeClient:
    """Each method is one of the calls in toxiproxy_client.mjs."""

    def __init__(self, admin):
        assert (ROOT / "node_modules/toxiproxy-node-client").is_dir(), "the client is missing; `npm ci` installs it"
        self.url = f"http://{admin}"

    def __getattr__(self, name):
        return partial(self.call, name)

    def call(self, name, *args):
        done = run("node", ROOT / "tests/real/toxiproxy_client.mjs", self.url, name, json.dumps(args))
        for status in (400, 404, 409):
            if f"Request failed with status code {status}" in done.stderr:
                raise Refused(status)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


class PythonClient:
    """The same calls, through toxiproxy-python."""

    def __init__(self, admin):
        host, _, port = admin.rpartition(":")
        self.server = Toxiproxy()
        self.server.update_api_consumer(host, int(port))

    def create(self, proxy):
        return self.server.create(**proxy).listen

    def populate(self, proxies):
        return {proxy.name: proxy.listen for proxy in self.server.populate(proxies)}

    def proxies(self):
        return {name: proxy.listen for name, proxy in self.server.proxies().items()}

    def destroy(self, name):
        assert self.server.get_proxy(name).destroy()

    def reset(self):
        assert self.server.reset()

    def set_enabled(self, name, enabled):
        proxy = self.server.get_proxy(name)
        (proxy.enable if enabled else proxy.disable)()

    def add_toxic(self, name, toxic):
        try:
            self.server.get_proxy(name).add_toxic(**toxic)
        except InvalidToxic:
            raise Refused(400) from None
        except ProxyExists:
            raise Refused(409) from None

    def remove_toxic(self, name, toxic):
        try:
            assert self.server.get_proxy(name).destroy_toxic(toxic)
        except NotFound:
            raise Refused(404) from None

    def attributes(self, name, toxic):
        return self.server.get_proxy(name).get_toxic(toxic).attributes


@dataclass
class Reply:
    """All that came over one connection. Times are seconds since just before it was opened."""

    data: bytes
    last_byte: float
    ended: float
    reset: bool

    @property
    def body(self):
        return self.data.partition(b"\r\n\r\n")[2]


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


def fetch(port, path="/", headers=""):
    data, last_byte, reset, start = b"", 0.0, False, time.monotonic()
    with connect(port) as connection:
        try:
            connection.sendall(f"GET {path} HTTP/1.0\r\n{headers}\r\n".encode())
            while piece := connection.recv(65536):
                data, last_byte = data + piece, time.monotonic() - start
        except ConnectionResetError:
            reset = True
    return Reply(data, last_byte, time.monotonic() - start, reset)


def toxic(kind, stream="downstream", toxicity=1, **attributes):
    return {"name": kind, "type": kind, "stream": stream, "toxicity": toxicity, "attributes": attributes}


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.fixture
def admin(tmp_path, spawn):
    """The admin address of a `tarpit run` with no file, which stands in for `toxiproxy-server`."""
    ports = tmp_path / "ports.json"
    tarpit = spawn(TARPIT, "run", "--admin", 0, "--ports-file", ports, "--state-dir", tmp_path / "state")
    tarpit.wait_until(ports.exists, "the ports file")
    yield json.loads(ports.read_text())["admin"]
    assert tarpit.stop() == 0, tarpit.log
    assert "panicked" not in tarpit.log


@pytest.fixture(params=[NodeClient, PythonClient], ids=["node", "python"])
def client(request, admin, monkeypatch):
    # The Python client keeps its address in a class, and obeys the environment's proxy settings.
    monkeypatch.setattr(APIConsumer, "host", APIConsumer.host)
    monkeypatch.setattr(APIConsumer, "port", APIConsumer.port)
    monkeypatch.setenv("no_proxy", "*")
    return request.param(admin)


@pytest.fixture
def upstream(nginx):
    return f"127.0.0.1:{nginx.ports[0]}"


@pytest.fixture
def port(client, upstream):
    """The port of a proxy, `web`, that the client has made."""
    return port_of(client.create({"name": "web", "listen": "127.0.0.1:0", "upstream": upstream}))


@pytest.mark.parametrize("stream", ["upstream", "downstream"])
def test_latency_delays_the_reply(client, port, stream):
    client.add_toxic("web", toxic("latency", stream, latency=400, jitter=100))
    reply = fetch(port)
    assert reply.body == HELLO
    assert reply.last_byte >= 0.3
    assert client.attributes("web", "latency") == {"latency": 400, "jitter": 100}


def test_stacked_latencies_add_up(client, port):
    for name in ("one", "two"):
        client.add_toxic("web", toxic("latency", latency=200) | {"name": name})
    assert fetch(port).last_byte >= 0.4


def test_bandwidth_is_in_kilobytes_a_second(client, port):
    client.add_toxic("web", toxic("bandwidth", rate=10))
    reply = fetch(port, "/small")
    assert reply.body == SMALL
    assert 0.6 <= reply.last_byte < 6


def test_slow_close_delays_the_close_and_not_the_data(client, port):
    client.add_toxic("web", toxic("slow_close", delay=2000))
    reply = fetch(port)
    assert reply.body == HELLO
    assert reply.last_byte < 2 <= reply.ended


def test_timeout_drops_the_data_and_then_closes(client, port):
    client.add_toxic("web", toxic("timeout", timeout=300))
    # A close by nginx would be passed on at once.
    reply = fetch(port, headers="Connection: keep-alive\r\n")
    assert (reply.data, reply.reset) == (b"", False)
    assert reply.ended >= 0.3


def test_a_timeout_of_zero_holds_the_connection_until_it_is_removed(client, port):
    client.add_toxic("web", toxic("timeout", timeout=0))
    with connect(port) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
        connection.settimeout(0.5)
        with pytest.raises(TimeoutError):
            connection.recv(1)
        client.remove_toxic("web", "timeout")
        connection.settimeout(PATIENCE)
        assert connection.recv(1) == b""
    assert fetch(port).body == HELLO


@pytest.mark.parametrize(("stream", "timeout"), [("downstream", 0), ("upstream", 300)])
def test_reset_peer_resets(client, port, stream, timeout):
    client.add_toxic("web", toxic("reset_peer", stream, timeout=timeout))
    reply = fetch(port)
    assert (reply.data, reply.reset) == (b"", True)
    assert reply.ended >= timeout / 1000


def test_slicer_pauses_between_pieces(client, port):
    client.add_toxic("web", toxic("slicer", average_size=1000, size_variation=0, delay=50_000))
    reply = fetch(port, "/small")
    assert reply.body == SMALL
    assert reply.last_byte >= 0.35


def test_limit_data_cuts_each_connection_at_the_byte(client, port):
    client.add_toxic("web", toxic("limit_data", bytes=1000))
    for _ in range(2):
        reply = fetch(port, "/small")
        assert len(reply.data) == 1000
        assert reply.body and SMALL.startswith(reply.body)


def test_a_toxicity_of_zero_spares_every_connection(client, port):
    client.add_toxic("web", toxic("limit_data", toxicity=0, bytes=1))
    assert [fetch(port).body for _ in range(10)] == [HELLO] * 10


@pytest.mark.parametrize("client", [NodeClient], ids=["node"], indirect=True)
def test_an_update_takes_effect(client, port):
    """The Python client has no call for it."""
    client.add_toxic("web", toxic("limit_data", bytes=10))
    client.update_toxic("web", "limit_data", toxic("limit_data", bytes=20))
    assert len(fetch(port).data) == 20


def test_disabling_drops_connections_and_enabling_listens_again(client, upstream):
    (port,) = free_ports(1)
    client.create({"name": "web", "listen": f"127.0.0.1:{port}", "upstream": upstream})
    with connect(port) as connection, connection.makefile("rb") as lines:
        connection.sendall(b"HEAD / HTTP/1.1\r\nHost: test\r\n\r\n")
        while (line := lines.readline()) != b"\r\n":
            assert line
        client.set_enabled("web", False)
        assert lines.read() == b""
    assert not accepts(port)
    client.set_enabled("web", True)
    assert fetch(port).body == HELLO


def test_populate_makes_proxies_and_can_be_repeated(client, upstream):
    addresses = {name: f"127.0.0.1:{port}" for name, port in zip("ab", free_ports(2), strict=True)}
    proxies = [{"name": name, "listen": listen, "upstream": upstream} for name, listen in addresses.items()]
    assert client.populate(proxies) == addresses
    client.add_toxic("a", toxic("limit_data", bytes=10))
    client.populate(proxies)
    assert client.proxies() == addresses
    assert len(fetch(port_of(addresses["a"])).data) == 10
    assert fetch(port_of(addresses["b"])).body == HELLO


def test_reset_removes_toxics_and_enables_proxies(client, port):
    client.add_toxic("web", toxic("limit_data", bytes=10))
    client.set_enabled("web", False)
    client.reset()
    assert fetch(port_of(client.proxies()["web"])).body == HELLO


def test_a_destroyed_proxy_stops_listening(client, port):
    client.destroy("web")
    assert client.proxies() == {}
    assert not accepts(port)


def test_mistakes_are_refused_and_change_nothing(client, port):
    client.add_toxic("web", toxic("limit_data", bytes=10))
    with pytest.raises(Refused, match="409"):
        client.add_toxic("web", toxic("limit_data", bytes=20))
    with pytest.raises(Refused, match="400"):
        client.add_toxic("web", toxic("latnecy", latency=1))
    with pytest.raises(Refused, match="404"):
        client.remove_toxic("web", "absent")
    assert len(fetch(port).data) == 10


def test_status_shows_a_toxic_and_clear_lifts_it(admin, client, port):
    client.add_toxic("web", toxic("limit_data", bytes=10) | {"name": "cut-short"})
    assert "cut-short" in run(TARPIT, "status", "--admin", admin, check=True).stdout
    run(TARPIT, "clear", "--admin", admin, check=True)
    assert fetch(port).body == HELLO
    client.add_toxic("web", toxic("limit_data", bytes=20) | {"name": "cut-short"})
    assert len(fetch(port).data) == 20
