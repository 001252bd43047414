"""The files of docs/deploying.md. Nothing here runs a container or systemd: their commands are run on loopback."""

import http.client
import json
import re
import secrets
import shlex
import signal
import threading
import tomllib
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kubernetes_validate
import pytest
import yaml

from support import PATIENCE, ROOT, TARPIT, free_ports, replace, rule_file, run, wait_for

MANIFESTS = sorted((ROOT / "examples/kubernetes").glob("*.yaml"))
TOKEN = secrets.token_hex(16)
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


def resources():
    return [resource for path in MANIFESTS for resource in yaml.safe_load_all(path.read_text())]


def resource(kind, name):
    (found,) = [each for each in resources() if (each["kind"], each["metadata"]["name"]) == (kind, name)]
    return found


SHOP = resource("Deployment", "shop")["spec"]["template"]
GAME_DAY = resource("Job", "shop-game-day")["spec"]["template"]
SIDECARS = SHOP["spec"]["initContainers"]


def named(items):
    return {item["name"]: item for item in items}


def service_port(service, port):
    """The pod's port behind a port of a Service."""
    spec = resource("Service", service)["spec"]
    assert spec["selector"].items() <= SHOP["metadata"]["labels"].items()
    (found,) = [each for each in spec["ports"] if each["port"] == port]
    return found.get("targetPort", port)


def get(address, path, headers=None):
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET", path, headers=headers or {})
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def answers(address, path):
    with suppress(ConnectionError):
        return get(address, path)[0] == 200


@contextmanager
def serving(status_for):
    """A server that answers each GET with `status_for(path)`. Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            # Either side may have hung up during a fault.
            with suppress(OSError):
                self.send_response(status_for(self.path))
                self.send_header("Content-Length", "0")
                self.end_headers()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def start_container(spawn, folder, pod, container, localize):
    """Runs a container's `args` and `env`, with its ConfigMap in `folder` and all text passed through `localize`."""
    (mount,) = container["volumeMounts"]
    files = resource("ConfigMap", named(pod["spec"]["volumes"])[mount["name"]]["configMap"]["name"])["data"]
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(localize(text))
    env = {}
    for variable in container["env"]:
        assert variable["valueFrom"] == {"secretKeyRef": {"name": "tarpit-admin", "key": "token"}}
        env[variable["name"]] = TOKEN
    assert "command" not in container
    args = [localize(arg).replace(mount["mountPath"], str(folder)) for arg in container["args"]]
    # The root file system is read-only, so nothing may depend on a state folder that can be made.
    return spawn(TARPIT, *args, env=env | {"TARPIT_STATE_DIR": "/dev/null/state"})


class Replica:
    """One pod of the Deployment. Its `shop` calls INVENTORY_URL on /checkout."""

    def __init__(self, folder, spawn, cleanup):
        url = named(SHOP["spec"]["containers"][0]["env"])["INVENTORY_URL"]["value"]
        self.inventory = cleanup.enter_context(serving(lambda _: 200))
        shop = cleanup.enter_context(
            serving(lambda path: get(self.outbound, "/stock")[0] if path == "/checkout" else 200)
        )
        declared = [port["containerPort"] for sidecar in SIDECARS for port in sidecar["ports"]]
        ports = [*declared, int(url.rpartition(":")[2])]
        self.addresses = {old: f"127.0.0.1:{new}" for old, new in zip(ports, free_ports(len(ports)), strict=True)}
        self.outbound = self.addresses[ports[-1]]
        self.inbound = self.addresses[service_port("shop", 80)]
        # What others reach has to be bound on every interface, and nothing else may be.
        self.hosts = {f"0.0.0.0:{port}": self.addresses[port] for port in declared} | {
            url.removeprefix("http://"): self.outbound,
            "127.0.0.1:8080": shop,
            "inventory:8080": self.inventory,
        }
        self.sidecars = []
        for sidecar in SIDECARS:
            process = start_container(spawn, folder / sidecar["name"], SHOP, sidecar, self.localize)
            process.wait_until(lambda sidecar=sidecar: self.probe(sidecar, "startupProbe"), "the startup probe")
            self.sidecars.append(process)

    def localize(self, text):
        return re.sub(r"[\w.-]+:\d+", lambda found: self.hosts[found[0]], text)

    def probe(self, sidecar, kind):
        request = sidecar[kind]["httpGet"]
        return answers(self.addresses[named(sidecar["ports"])[request["port"]]["containerPort"]], request["path"])

    def sidecar_port(self, name):
        port = named(resource("Service", "shop-sidecars")["spec"]["ports"])[name]["port"]
        return self.addresses[service_port("shop-sidecars", port)]

    def rules(self, side, proxy):
        status, body = get(self.sidecar_port(f"admin-{side}"), f"/api/proxies/{proxy}", AUTHORIZED)
        assert status == 200, body
        return named(json.loads(body)["rules"])


@pytest.fixture
def replica(tmp_path, spawn, cleanup):
    return Replica(tmp_path / "replica", spawn, cleanup)


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifests_are_valid(version):
    for each in resources():
        assert kubernetes_validate.validate(each, version, strict=True) == version


def test_a_misspelt_key_is_not_valid():
    broken = resource("Deployment", "shop")
    sidecar = broken["spec"]["template"]["spec"]["initContainers"][0]
    sidecar["restartPolicey"] = sidecar.pop("restartPolicy")
    with pytest.raises(kubernetes_validate.ValidationError, match="restartPolicey"):
        kubernetes_validate.validate(broken, "1.37", strict=True)


def test_the_files_in_the_config_maps_pass_check(tmp_path):
    files = [item for each in resources() if each["kind"] == "ConfigMap" for item in each["data"].items()]
    files = [(name, text) for name, text in files if name.endswith(".yaml")]
    assert len(files) == 3
    for name, text in files:
        (tmp_path / name).write_text(text)
        run(TARPIT, "check", tmp_path / name, check=True)


def test_the_containers_are_confined_and_fit_the_image():
    package = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert f"FROM rust:{package['rust-version']}-" in dockerfile
    assert 'ENTRYPOINT ["tarpit"]' in dockerfile
    for container in SIDECARS + GAME_DAY["spec"]["containers"]:
        context = container["securityContext"]
        assert container["image"] == f"tarpit:{package['version']}"
        assert context["runAsNonRoot"] and context["readOnlyRootFilesystem"]
        assert f"USER {context['runAsUser']}:{context['runAsGroup']}\n" in dockerfile
    assert [sidecar["restartPolicy"] for sidecar in SIDECARS] == ["Always", "Always"]
    assert "Secret" not in {each["kind"] for each in resources()}


def test_the_image_build_gets_every_embedded_file():
    copied = [
        name
        for line in re.findall(r"^COPY (\w.*) \S+$", (ROOT / "Dockerfile").read_text(), re.M)
        for name in line.split()
    ]
    assert copied == re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    for source in (ROOT / "src").rglob("*.rs"):
        for name in re.findall(r'include_(?:str|bytes)!\("(.*?)"\)', source.read_text()):
            assert (source.parent / name).resolve().relative_to(ROOT).parts[0] in copied


def test_the_sidecars_answer_probes_and_scrapes_and_stop_cleanly(replica):
    for sidecar in SIDECARS:
        assert replica.probe(sidecar, "readinessProbe") and replica.probe(sidecar, "livenessProbe")
    for side in ["out", "in"]:
        status, body = get(replica.sidecar_port(f"metrics-{side}"), "/metrics")
        assert status == 200 and "tarpit_buffered_bytes" in body
        assert get(replica.sidecar_port(f"metrics-{side}"), "/api/proxies")[0] == 404
        assert get(replica.sidecar_port(f"admin-{side}"), "/api/proxies")[0] == 401
    assert [process.stop() for process in replica.sidecars] == [0, 0]


def test_the_sidecars_fault_only_the_requests_that_ask(replica):
    assert get(replica.inbound, "/checkout")[0] == 200
    assert get(replica.inbound, "/checkout", {"x-chaos": "fail"})[0] == 503
    assert get(replica.outbound, "/stock", {"x-chaos": "slow"})[0] == 200
    assert replica.rules("in", "shop")["fail-on-request"]["fired"] == 1
    assert replica.rules("out", "inventory")["slow-on-request"]["fired"] == 1


def test_the_job_arms_every_replica_and_lifts_its_fault_when_deleted(tmp_path, spawn, cleanup):
    replicas = [Replica(tmp_path / f"replica-{number}", spawn, cleanup) for number in range(2)]

    def urls(found):
        # A list stands in for the headless name, and the first replica for the load balancer.
        behind = replicas if found[1] == "shop-sidecars" else replicas[:1]
        return ", ".join(f"http://{each.addresses[service_port(found[1], int(found[2]))]}" for each in behind)

    def localize(text):
        return re.sub(r"http://([\w.-]+):(\d+)", urls, text).replace("steady, for: 1m", "steady, for: 500ms")

    def stuck(replica):
        return [rule for name, rule in replica.rules("out", "inventory").items() if "stuck" in name]

    job = start_container(spawn, tmp_path / "job", GAME_DAY, *GAME_DAY["spec"]["containers"], localize)
    job.wait_until(lambda: all(map(stuck, replicas)), "the rule on every replica")
    job.wait_until(lambda: any(rule["fired"] for rule in stuck(replicas[0])), "a hang")
    assert job.stop() == 2, job.log
    wait_for(lambda: not any(map(stuck, replicas)), "the rule to be lifted")


def test_the_unit_starts_reloads_and_stops(tmp_path, spawn, cleanup):
    upstream = cleanup.enter_context(serving(lambda _: 200))
    admin, listen = (f"127.0.0.1:{port}" for port in free_ports(2))
    rules = tmp_path / "etc/rules.yaml"
    rules.parent.mkdir()
    rules.write_text(rule_file(upstream, listen=listen))
    unit = (ROOT / "examples/systemd/tarpit.service").read_text()
    for old, new in {
        "/usr/local/bin/tarpit": TARPIT,
        "/etc/tarpit": rules.parent,
        "/var/lib/tarpit": tmp_path / "state",
        "127.0.0.1:8474": admin,
    }.items():
        assert old in unit
        unit = unit.replace(old, shlex.quote(str(new)))
    (start,) = map(shlex.split, re.findall(r"^ExecStart=(.*)", unit, re.M))
    check, hang_up = map(shlex.split, re.findall(r"^ExecReload=(.*)", unit, re.M))
    assert hang_up == ["/bin/kill", "-HUP", "$MAINPID"]

    service = spawn(*start)
    service.wait_until(lambda: answers(admin, "/readyz"), "readiness")
    assert get(listen, "/")[0] == 200

    replace(rules, rule_file(upstream, "respond: 503", listen=listen))
    run(*check, check=True)
    service.child.send_signal(signal.SIGHUP)
    service.wait_until(lambda: get(listen, "/")[0] == 503, "the new rule")

    replace(rules, rule_file(upstream, "respnd: 500", listen=listen))
    assert run(*check).returncode == 2
    assert get(listen, "/")[0] == 503
    assert service.stop() == 0
