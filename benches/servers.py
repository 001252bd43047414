"""The origin, and how each proxy is configured for a given setup."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Literal

from rig import DESCRIPTORS, HOST, Failure, Process, Rig

Json = Mapping[str, object]
Protocol = Literal["http", "h2c", "tcp"]

SMALL_REPLY = "/api/items/42?page=1"
UNLIMITED = 1_000_000_000


@dataclass(frozen=True)
class Origin:
    port: int
    h2c_port: int
    root: Path

    def reply_of(self, size: int) -> str:
        """The path of a reply with this many bytes."""
        with (self.root / str(size)).open("ab") as file:
            file.truncate(size)
        return f"/sized/{size}"


@dataclass(frozen=True)
class Certificate:
    cert: Path
    key: Path


@dataclass(frozen=True)
class Setup:
    """What a case asks of every proxy in it."""

    origin: Origin
    caller: Protocol = "http"
    upstream: Protocol = "http"
    tls: Certificate | None = None
    large_buffers: bool = False
    # Whether HAProxy may give one caller's upstream connection to the next. tarpit never does.
    reuse: bool = True
    # tarpit's rules, and the delay that stands for them in a peer.
    rules: Sequence[Json] = ()
    peer_delay_ms: int = 0
    guards: Sequence[Json] = ()
    # Beyond one, tarpit may use the load's core too.
    threads: int = 1
    flags: Sequence[str] = ()
    # What tarpit reads where its peers relay TCP.
    scheme: str | None = None

    @property
    def upstream_port(self) -> int:
        return self.origin.h2c_port if self.upstream == "h2c" else self.origin.port


@dataclass(frozen=True)
class Proxy:
    process: Process
    port: int
    admin: int = 0
    held_metric: tuple[str, str] = ("", "")

    def held(self) -> int:
        """How many requests the proxy says that it is holding."""
        return metric(self.admin, *self.held_metric)

    def put_rule(self, name: str, rule: Json) -> None:
        call(self.admin, f"/api/proxies/bench/rules/{name}", rule, "PUT")

    def remove_rule(self, name: str) -> None:
        call(self.admin, f"/api/proxies/bench/rules/{name}", method="DELETE")

    def is_ready(self) -> bool:
        try:
            call(self.admin, "/readyz")
        except (ConnectionRefusedError, Failure):
            return False
        return True


def metric(port: int, path: str, name: str) -> int:
    """The sum of the series that have this name."""
    values = re.findall(rf"^{re.escape(name)}(?:{{.*}}|:)? (\S+)$", call(port, path), re.MULTILINE)
    return round(sum(map(float, values)))


def call(port: int, path: str, body: Json | None = None, method: str = "GET") -> str:
    connection = HTTPConnection(HOST, port, timeout=60)
    try:
        connection.request(method, path, json.dumps(body) if body else None)
        reply = connection.getresponse()
        text = reply.read().decode()
    finally:
        connection.close()
    if reply.status // 100 != 2:
        raise Failure(f"{path} answered {reply.status}: {text}")
    return text


def certificate(rig: Rig) -> Certificate:
    cert = rig.write(".pem")
    # HAProxy looks for the key under this name.
    key = cert.with_suffix(".pem.key")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=localhost"
    rig.run([*request.split(), "-out", cert, "-keyout", key], timeout=30)
    return Certificate(cert, key)


def _nginx_command(rig: Rig, http: str) -> list[object]:
    temp_paths = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    # Without a master the one worker keeps our user, and so can read the private folder.
    config = f"""
        daemon off;
        master_process off;
        pid "{rig.write(".pid")}";
        events {{ worker_connections {DESCRIPTORS}; }}
        http {{
            access_log off;
            keepalive_requests {UNLIMITED};
            keepalive_timeout 1h;
            {temp_paths}
            {http}
        }}
    """
    return ["nginx", "-e", "stderr", "-p", rig.folder, "-c", rig.write(".conf", config)]


@contextmanager
def start_origin(rig: Rig) -> Iterator[Origin]:
    origin = Origin(rig.free_port(), rig.free_port(), rig.folder / "sized")
    origin.root.mkdir(exist_ok=True)
    server = f"""
        server {{
            listen {HOST}:{origin.port} backlog=4096;
            listen {HOST}:{origin.h2c_port} backlog=4096 http2;
            location / {{ return 200 "{"x" * 100}"; }}
            # Unlike `return`, this reads the whole body first.
            location /sink {{
                client_max_body_size 0;
                client_body_buffer_size 2m;
                proxy_pass_request_body off;
                proxy_set_header Content-Length "";
                proxy_pass http://{HOST}:{origin.port}/;
            }}
            location /sized/ {{ root "{rig.folder}"; sendfile on; }}
        }}
    """
    with rig.spawn(_nginx_command(rig, server), rig.load_core) as process:
        process.wait_for_port(origin.port)
        yield origin


@contextmanager
def spawn_tarpit(rig: Rig, setup: Setup, port: int) -> Iterator[Proxy]:
    """Does not wait for it to listen."""
    proxy: dict[str, object] = {
        "listen": f"{HOST}:{port}",
        "upstream": f"{setup.scheme or setup.upstream}://{HOST}:{setup.upstream_port}",
        "rules": setup.rules,
        "guards": setup.guards,
    }
    if setup.tls:
        proxy["tls"] = {"cert": str(setup.tls.cert), "key": str(setup.tls.key)}
    rules = rig.write(".json", json.dumps({"proxies": {"bench": proxy}}))
    admin = rig.free_port()
    cores = [rig.proxy_core, rig.load_core][: setup.threads]
    command = [rig.tarpit, "run", rules, "--threads", setup.threads, "--admin", admin, *setup.flags]
    with rig.spawn(command, *cores) as process:
        yield Proxy(process, port, admin, ("/metrics", "tarpit_in_flight"))


@contextmanager
def _tarpit(rig: Rig, setup: Setup, port: int) -> Iterator[Proxy]:
    with spawn_tarpit(rig, setup, port) as proxy:
        proxy.process.wait_for_port(proxy.admin)
        yield proxy


@contextmanager
def _haproxy(rig: Rig, setup: Setup, port: int) -> Iterator[Proxy]:
    splices = setup.large_buffers and setup.caller == "tcp"
    tls = f'ssl crt "{setup.tls.cert}"' if setup.tls else ""
    config = f"""
        global
            nbthread 1
            noreuseport
            {"tune.bufsize 262144" if setup.large_buffers else ""}
            {"tune.pipesize 1048576" if splices else ""}
        listen bench
            {"option splice-response" if splices else ""}
            mode {"tcp" if setup.caller == "tcp" else "http"}
            {"" if setup.caller == "tcp" else "http-reuse always" if setup.reuse else "http-reuse never"}
            timeout connect 1m
            timeout client 1h
            timeout server 1h
            bind {HOST}:{port} {tls} {"proto h2" if setup.caller == "h2c" else ""}
            server origin {HOST}:{setup.upstream_port} {"proto h2" if setup.upstream == "h2c" else ""}
    """
    with rig.spawn(["haproxy", "-db", "-f", rig.write(".cfg", config.rstrip() + "\n")], rig.proxy_core) as process:
        yield Proxy(process, port)


@contextmanager
def _nginx(rig: Rig, setup: Setup, port: int) -> Iterator[Proxy]:
    server = f"""
        upstream origin {{
            server {HOST}:{setup.upstream_port};
            keepalive 1024;
            keepalive_requests {UNLIMITED};
        }}
        server {{
            listen {HOST}:{port} backlog=4096;
            location / {{
                proxy_pass http://origin;
                proxy_http_version 1.1;
                proxy_set_header Connection "";
                {"proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;" if setup.large_buffers else ""}
            }}
        }}
    """
    with rig.spawn(_nginx_command(rig, server), rig.proxy_core) as process:
        yield Proxy(process, port)


def _envoy_address(port: int) -> Json:
    return {"socket_address": {"address": HOST, "port_value": port}}


def _envoy_typed(kind: str, **fields: object) -> Json:
    return {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}


def _envoy_extension(name: str, kind: str, **fields: object) -> Json:
    return {"name": name, "typed_config": _envoy_typed(kind, **fields)}


def _envoy_listener(setup: Setup, port: int) -> Json:
    # With no delay asked for, the filter is there but never matches, like tarpit's idle rules.
    fault = _envoy_extension(
        "fault",
        "filters.http.fault.v3.HTTPFault",
        delay={"fixed_delay": f"{(setup.peer_delay_ms or 1000) / 1000}s", "percentage": {"numerator": 100}},
        headers=[] if setup.peer_delay_ms else [{"name": "x-never", "present_match": True}],
    )
    route = {"match": {"prefix": "/"}, "route": {"cluster": "origin", "timeout": "0s"}}
    router = _envoy_extension(
        "router", "filters.http.router.v3.Router", dynamic_stats=False, suppress_envoy_headers=True
    )
    manager = _envoy_extension(
        "http",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="bench",
        generate_request_id=False,
        route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        http_filters=[fault, router],
    )
    chain: dict[str, object] = {"filters": [manager]}
    if setup.tls:
        pair = {"certificate_chain": {"filename": str(setup.tls.cert)}, "private_key": {"filename": str(setup.tls.key)}}
        chain["transport_socket"] = _envoy_extension(
            "tls", "transport_sockets.tls.v3.DownstreamTlsContext", common_tls_context={"tls_certificates": [pair]}
        )
    return {"address": _envoy_address(port), "enable_reuse_port": False, "filter_chains": [chain]}


def _envoy_cluster(setup: Setup) -> Json:
    endpoint = {"endpoint": {"address": _envoy_address(setup.upstream_port)}}
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), UNLIMITED)
    options = "upstreams.http.v3.HttpProtocolOptions"
    version = "http2_protocol_options" if setup.upstream == "h2c" else "http_protocol_options"
    return {
        "name": "origin",
        "connect_timeout": "60s",
        "load_assignment": {"cluster_name": "origin", "endpoints": [{"lb_endpoints": [endpoint]}]},
        "circuit_breakers": {"thresholds": [limits]},
        "typed_extension_protocol_options": {
            f"envoy.extensions.{options}": _envoy_typed(options, explicit_http_config={version: {}})
        },
    }


@contextmanager
def _envoy(rig: Rig, setup: Setup, port: int) -> Iterator[Proxy]:
    admin = rig.free_port()
    config = {
        "admin": {"address": _envoy_address(admin)},
        "static_resources": {"listeners": [_envoy_listener(setup, port)], "clusters": [_envoy_cluster(setup)]},
    }
    flags = ["--concurrency", "1", "--disable-hot-restart", "--log-level", "error"]
    with rig.spawn(["envoy", "-c", rig.write(".json", json.dumps(config)), *flags], rig.proxy_core) as process:
        process.wait_for_port(admin)
        yield Proxy(process, port, admin, ("/stats?filter=active_faults", "http.bench.fault.active_faults"))


@contextmanager
def _toxiproxy(rig: Rig, setup: Setup, port: int) -> Iterator[Proxy]:
    admin = rig.free_port()
    command = ["env", "GOMAXPROCS=1", "LOG_LEVEL=error", "toxiproxy-server", "-host", HOST, "-port", admin]
    with rig.spawn(command, rig.proxy_core) as process:
        process.wait_for_port(admin)
        proxy = {"name": "bench", "listen": f"{HOST}:{port}", "upstream": f"{HOST}:{setup.upstream_port}"}
        call(admin, "/proxies", proxy, "POST")
        if setup.peer_delay_ms:
            toxic = {"type": "latency", "stream": "upstream", "attributes": {"latency": setup.peer_delay_ms}}
            call(admin, "/proxies/bench/toxics", toxic, "POST")
        yield Proxy(process, port)


TARPIT, HAPROXY, NGINX, ENVOY, TOXIPROXY = "tarpit", "HAProxy", "nginx", "Envoy", "Toxiproxy"

# The peers that a run can do without, and their programs.
OPTIONAL = {ENVOY: "envoy", TOXIPROXY: "toxiproxy-server"}

_STARTERS: Mapping[str, Callable[[Rig, Setup, int], AbstractContextManager[Proxy]]] = {
    TARPIT: _tarpit,
    HAPROXY: _haproxy,
    NGINX: _nginx,
    ENVOY: _envoy,
    TOXIPROXY: _toxiproxy,
}


@contextmanager
def start_proxy(rig: Rig, name: str, setup: Setup) -> Iterator[Proxy]:
    with _STARTERS[name](rig, setup, rig.free_port()) as proxy:
        proxy.process.wait_for_port(proxy.port)
        yield proxy
