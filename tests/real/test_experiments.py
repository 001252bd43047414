"""`tarpit experiment` and `tarpit demo`, on the shipped examples and as docs/experiments.md describes them."""

import errno
import fcntl
import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import termios
import time

import pytest

from support import PATIENCE, ROOT, TARPIT, curl, environment, program, run

EXAMPLES = ROOT / "examples/experiments"
GUIDE = ROOT / "docs/experiments.md"

# Seconds for each phase: the least in which the example's effect has built up with room to spare.
SHORTENED = {
    "1-queueing-model": [8, 6],
    "2-timer-sweep": [3, 1.5],
    "3-collocation": [0.5, 1.5],
    "4-self-call": [2],
    "5-three-partners": [2],
    "6-granularity": [1, 2],
    "7-huge-reply": [3],
    "8-retry-storm": [1, 1.5, 3.5],
    "9-real-service": [1, 2],
    "10-spool": [1, 3, 2],
}


def finish(spawned, seconds):
    """Waits for a run that is planned to take that long, and returns its output if it passed."""
    assert spawned.child.wait(seconds + PATIENCE) == 0, spawned.log
    return spawned.log


def row(rows, **keys):
    (found,) = (candidate for candidate in rows if keys.items() <= candidate.items())
    return found


@pytest.fixture
def experiment(tmp_path, spawn):
    """`experiment(text, *args)` starts one, on no admin port unless `admin` names the flags for that."""

    def start(text, *args, admin=("--admin", "off")):
        file = tmp_path / "experiment.yaml"
        file.write_text(text)
        return spawn(TARPIT, "experiment", file, *admin, "--json", tmp_path / "report.json", *args)

    return start


@pytest.fixture
def report(tmp_path):
    return lambda: json.loads((tmp_path / "report.json").read_text())


def test_every_example_is_run_and_explained():
    assert {file.stem for file in EXAMPLES.glob("[0-9]*.yaml")} == set(SHORTENED)
    page = (ROOT / "docs/examples.md").read_text()
    assert list(SHORTENED) == re.findall(r"\(\.\./examples/experiments/(\d[\w-]+)\.yaml\)", page)


@pytest.mark.parametrize("name", SHORTENED)
def test_an_example_shows_its_effect(name, tmp_path, experiment, report):
    lengths = list(SHORTENED[name])
    text = re.sub(r"\bfor: \d+s", lambda _: f"for: {lengths.pop(0)}s", (EXAMPLES / f"{name}.yaml").read_text())
    assert not lengths
    shutil.copy(EXAMPLES / "shop.py", tmp_path)

    output = finish(experiment(text), 60)

    result = report()
    assert result["passed"] and not result["problems"]
    assert len(result["expectations"]) >= text.partition("\nexpect:\n")[2].count("\n") > 0
    assert {check["status"] for check in result["expectations"]} == {"passed"}
    assert "\x1b" not in output
    if name == "9-real-service":
        hurt = {found["subject"] for found in result["findings"] if found["kind"] == "healthy_route_hurt"}
        assert "checkout" not in hurt


DRIVEN = """
name: An outside driver
services:
  shop: { routes: { /browse: [{ work: 5ms }] } }
phases:
  - { name: steady, for: 3s }
  - { name: outage, for: 2s, rules: { shop: [{ name: down, respond: 503 }] } }
variants:
  first: {}
  second: {}
expect:
  - { phase: steady, proxy: shop, requests: ">= 10", success: "> 90%" }
  - { phase: outage, proxy: shop, requests: ">= 10", success: "< 10%" }
"""

K6_SCRIPT = """
import { sleep } from "k6";
import http from "k6/http";
import { Counter } from "k6/metrics";

const refused = new Counter("refused");
export const options = { vus: 2, duration: "5s" };

export default function () {
  refused.add(http.get(`http://${__ENV.TARPIT_PROXY_SHOP}/browse`).status === 503 ? 1 : 0);
  sleep(0.01);
}

export const handleSummary = ({ metrics }) => ({
  [`${__ENV.SUMMARIES}/${__ENV.TARPIT_VARIANT}.json`]: JSON.stringify(metrics),
});
"""


def test_k6_drives_each_variant_and_counts_what_tarpit_counts(tmp_path, experiment, report):
    script = tmp_path / "browse.js"
    script.write_text(K6_SCRIPT)
    k6 = [program("k6"), "run", "--no-usage-report", "--quiet", "--address", "127.0.0.1:0"]

    finish(experiment(DRIVEN, "--", *k6, "--env", f"SUMMARIES={tmp_path}", script), 15)

    for variant in ("first", "second"):
        seen = json.loads((tmp_path / f"{variant}.json").read_text())
        ok = sum(row(report()["proxies"], variant=variant, phase=phase)["ok"] for phase in ("steady", "outage"))
        answered = seen["http_reqs"]["values"]["count"] - seen["refused"]["values"]["count"]
        assert seen["refused"]["values"]["count"] >= 10
        assert answered == ok


def test_a_driver_that_fails_makes_the_run_prove_nothing(experiment, report):
    running = experiment(DRIVEN, "--", "sh", "-c", "exit 3")
    assert running.wait() == 2, running.log
    assert not report()["passed"]


def test_the_file_and_the_wrk_command_of_the_guide(tmp_path, spawn):
    guide = GUIDE.read_text()
    (tmp_path / "shop.yaml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    (command,) = re.findall(r"^tarpit experiment .*wrk.*$", guide, re.MULTILINE)
    (tmp_path / "tarpit").symlink_to(program(TARPIT))
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "TARPIT_ADMIN": "0"}
    program("wrk")

    output = finish(spawn("sh", "-c", f"exec {command}", env=env, cwd=tmp_path), 35)

    assert re.search(r"^PASSED: (\d+) of \1 expectations held", output, re.MULTILINE)
    completed = [int(count) for count in re.findall(r"(\d+) requests in", output)]
    assert len(completed) == 2 and min(completed) > 100, output


def test_the_demo_passes_and_ends_with_what_to_do_next(tmp_path, spawn):
    output = finish(spawn(TARPIT, "demo", "--admin", "off", cwd=tmp_path), 30)
    _, verdict, ending = output.partition("\nPASSED")
    assert verdict
    assert re.search(r"your own service.*\n +tarpit run --listen .* --upstream .* --rule ", ending, re.DOTALL)


GUARDED = """
name: Every guard
services:
  shop:
    workers: 5
    routes: { /checkout: [{ call: inventory/stock }] }
  inventory:
    routes: { /stock: [{ work: 5ms }] }
    guards:
      - bulkhead: 3
      - retry: { attempts: 2, backoff: 10ms }
      - breaker: { min_calls: 5, open_for: 200ms }
      - timeout: 100ms
load:
  checkout: { to: shop/checkout, rate: 100/s, timeout: 1s }
phases:
  - { name: outage, for: 1m, rules: { inventory: [{ name: stuck, hang: request }] } }
"""


def admin_of(running, ports_file):
    running.wait_until(ports_file.exists, "the ports file")
    return json.loads(ports_file.read_text())["admin"]


def scrape_until(running, admin, patterns):
    def scrape():
        text = curl(f"http://{admin}/metrics").body.decode()
        return all(re.search(pattern, text, re.MULTILINE) for pattern in patterns) and text

    return running.wait_until(scrape, f"{patterns} in the metrics")


def test_promtool_accepts_the_metrics_of_a_guarded_experiment(tmp_path, experiment, report):
    running = experiment(GUARDED, "--ports-file", tmp_path / "ports.json", admin=("--admin", 0))
    acted = [
        rf'^tarpit_guard_actions_total{{.*guard="{guard}".*}} [1-9]'
        for guard in ("bulkhead", "retry", "breaker", "timeout")
    ]
    families = (
        "breaker_state load_requests_total load_duration_seconds_bucket load_in_flight "
        "service_workers service_busy_workers service_queue_depth experiment_phase"
    )
    present = [f"^tarpit_{family}{{" for family in families.split()]
    metrics = scrape_until(running, admin_of(running, tmp_path / "ports.json"), acted + present)

    checked = run("promtool", "check", "metrics", input=metrics)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    running.child.send_signal(signal.SIGINT)
    assert running.wait() == 2
    assert row(report()["results"], load="checkout")["sent"] > 0


def test_an_experiment_picks_another_admin_port_if_the_default_is_taken(tmp_path, experiment, cleanup):
    try:
        cleanup.enter_context(socket.create_server(("127.0.0.1", 8474)))
    except OSError as error:
        # A tarpit that the developer has left running takes the port just as well.
        assert error.errno == errno.EADDRINUSE
    running = experiment(GUARDED, "--ports-file", tmp_path / "ports.json", admin=())

    admin = admin_of(running, tmp_path / "ports.json")
    assert admin.startswith("127.0.0.1:") and admin != "127.0.0.1:8474"
    running.wait_log(re.escape(f"http://{admin}/metrics"))
    scrape_until(running, admin, [r'^tarpit_experiment_phase{.*phase="outage".*} 1'])


def test_progress_is_redrawn_in_place_on_a_terminal(tmp_path, cleanup):
    file = tmp_path / "experiment.yaml"
    file.write_text(GUARDED.replace("for: 1m", "for: 3s"))
    screen, terminal = pty.openpty()
    cleanup.callback(os.close, screen)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [program(TARPIT), "experiment", file, "--admin", "off"]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal, env=environment({"TERM": "xterm"})
    )
    cleanup.enter_context(child)
    cleanup.callback(child.kill)
    os.close(terminal)

    shown, deadline = b"", time.monotonic() + PATIENCE
    while select.select([screen], [], [], max(0, deadline - time.monotonic()))[0]:
        try:
            chunk = os.read(screen, 4096)
        except OSError:
            # Linux reports the terminal's last close as an error.
            break
        if not chunk:
            break
        shown += chunk

    assert child.wait(PATIENCE) == 0, shown
    *before, summary = shown.decode().split("\r\x1b[2K")
    frames = [frame for frame in before if re.search(r"outage +checkout .* ok", frame)]
    assert sum("\n" not in frame for frame in frames) >= 3
    assert frames[0].count("█") < frames[-1].count("█")
    assert re.search(r"^outage +checkout +default +300 ", summary, re.MULTILINE)
    # Line wrapping is off while a frame is drawn, and must not stay off.
    assert shown.count(b"\x1b[?7l") == shown.count(b"\x1b[?7h")
