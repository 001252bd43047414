"""The dashboards' queries in a real Prometheus, which scrapes two replicas of an experiment."""

import http.client
import json
import math
import re
import signal
import socket
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlencode

import pytest
from pytest import approx

from support import PATIENCE, ROOT, TARPIT, Process, accepts, free_ports, run

FOLDER = ROOT / "dashboards"
BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((FOLDER / "grafana").glob("*.json"))}
CHARTS = [panel for board in BOARDS.values() for panel in board["panels"] if panel["type"] != "row"]
PANELS = {panel["title"]: panel for panel in CHARTS}
WINDOW = 8

# The loops around the shop are closed, so the outage ends in a state that does not depend on the machine's speed: every
# worker is stuck at the inventory, and all 25 users at the shop. The replicas differ in their workers, so that a sum, a
# maximum and a mean all differ.
WORKERS = (10, 6)
EXPERIMENT = """
name: Known figures
proxies:
  gone: { listen: 0, upstream: "http://127.0.0.1:CLOSED" }
services:
  shop:
    workers: WORKERS
    routes: { /checkout: [{ call: inventory/stock }], /browse: [{ work: 5ms }] }
  inventory: { routes: { /stock: [{ work: 20ms }] } }
  search: { routes: { /find: [{ work: 5ms }] }, rules: [{ name: slow, delay: 600ms }] }
  ads: { routes: { /banner: [{ work: 5ms }] }, rules: [{ name: deaf, hang: request }] }
  mail:
    routes: { /send: [{ work: 5ms }] }
    rules: [{ name: down, hang: request }]
    guards: [{ breaker: 50% }, { timeout: 50ms }]
  audit:
    routes: { /log: [] }
    rules: [{ name: busy, respond: 503 }]
    guards: [{ spool: { dir: spool-WORKERS, max_backoff: 500ms } }]
load:
  audit: { to: audit/log, users: WORKERS, think: 1h }
  checkout: { to: shop/checkout, users: 20, think: 200ms, timeout: 60s }
  browse: { to: shop/browse, users: 5, think: 200ms, timeout: 60s }
  search: { to: search/find, rate: 20/s }
  ads: { to: ads/banner, rate: 10/s, timeout: 1s }
  mail: { to: mail/send, rate: 20/s }
  gone: { to: gone/, rate: 5/s }
phases:
  - { name: steady, for: 2s }
  - { name: outage, for: 26s, rules: { inventory: [{ name: stuck, hang: request }] } }
"""


@dataclass
class Prometheus:
    port: int
    instances: list
    # The moment that queries are about, and the bounds of when the outage's first call got stuck.
    moment: float | None = None
    stuck_after: float = 0
    stuck_before: float = 0

    def get(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            connection.request("GET", path)
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    def query(self, expression, **variables):
        """The labels and value of each series that is a number, with variables filled in as Grafana would."""
        variables = {"job": ".*", "instance": ".*", "proxy": ".*", "__rate_interval": f"{WINDOW}s"} | variables
        expression = re.sub(r"\$(\w+)", lambda found: variables[found[1]], expression)
        status, body = self.get(f"/api/v1/query?{urlencode({'query': expression, 'time': self.moment or time.time()})}")
        assert status == 200, body
        found = [(series["metric"], float(series["value"][1])) for series in json.loads(body)["data"]["result"]]
        return [(labels, value) for labels, value in found if math.isfinite(value)]

    def lines(self, target, **variables):
        found = self.query(target["expr"], **variables)
        legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
        lines = {legend.format(**labels): value for labels, value in found}
        assert len(lines) == len(found), "two lines have the same legend"
        return lines

    def panel(self, title, **variables):
        """A panel's values by legend."""
        targets = PANELS[title]["targets"]
        return {name: value for target in targets for name, value in self.lines(target, **variables).items()}


@pytest.fixture(scope="module")
def closed():
    """A port that refuses connections, and that no other server can take."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, closed):
    """A Prometheus that has recorded a whole window of the outage. The experiments have been stopped."""
    folder = tmp_path_factory.mktemp("dashboards")
    port, *ports = free_ports(3)
    client = Prometheus(port, [f"127.0.0.1:{port}" for port in ports])
    config = folder / "prometheus.yaml"
    job = {"job_name": "tarpit", "scrape_interval": "1s", "static_configs": [{"targets": client.instances}]}
    config.write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"]
    with Process(folder / "prometheus.log", "prometheus", *flags) as server:
        server.wait_until(lambda: accepts(port) and client.get("/-/ready")[0] == 200, "Prometheus to be ready")
        server.wait_until(lambda: client.query("count(up) == 2"), "the first scrapes")
        with ExitStack() as replicas:
            client.stuck_after = time.time() + 2
            for workers, instance in zip(WORKERS, client.instances, strict=True):
                file = folder / f"{workers}.yaml"
                file.write_text(EXPERIMENT.replace("WORKERS", str(workers)).replace("CLOSED", str(closed)))
                command = [TARPIT, "experiment", file, "--admin", "off", "--metrics", instance]
                replica = replicas.enter_context(Process(file.with_suffix(".log"), *command, stop_with=signal.SIGINT))
                replica.wait_log("steady")

            def reach(condition):
                def holds():
                    time.sleep(0.1)
                    client.moment = time.time()
                    return client.query(condition)

                replica.wait_until(holds, condition)
                return client.moment

            queued = sum(25 - workers for workers in WORKERS)
            client.stuck_before = reach(f'sum(tarpit_service_queue_depth{{service="shop"}}) == {queued}')
            moment = reach(f"count(timestamp(tarpit_buffered_bytes) > {client.stuck_before + WINDOW}) == 2")
            # A scrape is dated by its start. After a later one, nothing from before the moment is still on its way.
            reach(f"count(timestamp(up) > {moment}) == 2")
            client.moment = moment
        yield client


def test_the_committed_json_is_what_the_generator_writes(tmp_path):
    run(sys.executable, FOLDER / "generate.py", tmp_path, check=True)
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {path.name: path.read_text() for path in (FOLDER / "grafana").iterdir()}
    assert set(BOARDS) == {"overview", "cascade", "timers"}
    assert len(PANELS) == len(CHARTS)


def test_promtool_accepts_the_configuration_and_the_alerts_pass_their_tests():
    run("promtool", "check", "config", FOLDER / "prometheus/prometheus.yaml", check=True)
    run("promtool", "test", "rules", FOLDER / "prometheus/alerts.test.yaml", check=True)


def test_the_compose_example_has_a_valid_experiment():
    run(TARPIT, "check", FOLDER / "experiment.yaml", check=True)


def test_the_alerts_use_series_that_exist(prometheus):
    selectors = re.findall(r"tarpit_\w+(?:{.*?})?", (FOLDER / "prometheus/alerts.yaml").read_text())
    assert selectors
    for selector in selectors:
        assert prometheus.query(selector), selector


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_has_data_and_obeys_the_variables(prometheus, title):
    assert PANELS[title]["description"]
    for target in PANELS[title]["targets"]:
        assert prometheus.lines(target)
        assert not prometheus.lines(target, job="another")
        assert not prometheus.lines(target, instance="another")
        assert not any("proxy" in labels for labels, _ in prometheus.query(target["expr"], proxy="another"))


@pytest.mark.parametrize("name", BOARDS)
def test_variables_and_annotations_have_values(prometheus, name):
    values = {}
    for variable in BOARDS[name]["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values[variable["name"]] = {labels[label] for labels, _ in prometheus.query(series)}
    proxies = {"gone", "shop", "inventory", "search", "ads", "mail", "audit"}
    assert values == {"job": {"tarpit"}, "instance": set(prometheus.instances), "proxy": proxies}
    (annotation,) = BOARDS[name]["annotations"]["list"]
    assert {labels["rule"] for labels, _ in prometheus.query(annotation["expr"])} == {
        "stuck",
        "slow",
        "deaf",
        "down",
        "busy",
    }


def about(value):
    """A rate is off by as much as a scrape is late. A wrong aggregation is off by over a third."""
    return approx(value, rel=0.15)


def test_waiting_calls_add_up_across_replicas(prometheus):
    hops = prometheus.panel("Calls waiting per hop")
    assert (hops["inventory"], hops["shop"]) == (about(16), about(50))
    assert prometheus.panel("Calls waiting per hop", instance=prometheus.instances[1])["inventory"] == about(6)
    causes = prometheus.panel("Calls waiting by cause")
    assert (causes["inventory injected"], causes["inventory upstream"]) == (about(16), 0)
    assert (causes["shop injected"], causes["shop upstream"]) == (0, about(50))
    pools = prometheus.panel("Stand-in pools")
    assert (pools["shop busy"], pools["shop queued"]) == (16, 34)


def test_ages_and_the_fullest_replica_do_not_add_up(prometheus):
    fullest = prometheus.panel("In flight on the fullest replica")
    assert (fullest["inventory"], fullest["shop"]) == (10, 25)
    age = prometheus.panel("Oldest stuck call")["inventory stock"]
    assert WINDOW <= age <= prometheus.moment - prometheus.stuck_after + 1
    each = [prometheus.panel("Oldest stuck call", instance=one)["inventory stock"] for one in prometheus.instances]
    assert age == max(each)


def test_a_healthy_route_is_seen_to_starve(prometheus):
    faulted = prometheus.panel("Calls waiting on faulted routes")
    assert set(faulted) >= {"inventory stock", "search find", "ads banner"}
    assert faulted["inventory stock"] == about(16)
    healthy = prometheus.panel("Calls waiting on healthy routes")
    assert not set(healthy) & set(faulted)
    assert (healthy["shop browse"], healthy["shop checkout"]) == (about(10), about(40))
    assert prometheus.panel("Goodput of healthy routes")["shop browse"] == 0
    goodput = prometheus.panel("Goodput of faulted routes")
    assert (goodput["inventory stock"], goodput["search find"]) == (0, about(40))


def test_injected_latency_is_told_from_real(prometheus):
    mean = prometheus.panel("Mean latency, injected against real")
    assert mean["search caller"] - mean["search upstream"] == approx(0.6, abs=0.2)
    p99 = prometheus.panel("p99 latency, injected against real")
    assert 0.6 <= p99["search caller"] <= 2.5
    assert p99["search upstream"] < p99["search caller"]
    assert prometheus.panel("Armed rules")["inventory stuck hang"] == 2


def test_timers_and_goodput(prometheus):
    assert prometheus.panel("When callers give up")["ads banner"] == approx(1, abs=0.25)
    assert prometheus.panel("Callers giving up")["ads banner"] == about(20)
    shares = prometheus.panel("Share of good answers")
    assert (shares["search find"], shares["ads banner"], shares["mail send"]) == (approx(1), 0, 0)
    assert "shop browse" not in shares
    assert sum(prometheus.panel("Breakers").values()) == 2


def test_a_backlog_adds_up_and_its_age_does_not(prometheus):
    assert prometheus.panel("Spool backlog")["audit spool waiting"] == sum(WORKERS)
    assert WINDOW <= prometheus.panel("Oldest spooled message")["audit spool"] <= 28
    assert prometheus.panel("Spool deliveries")["audit spool failed"] > 0
    assert prometheus.panel("Dead messages") == {"audit spool": 0}
