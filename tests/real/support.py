"""Starting programs, waiting on conditions, and driving tarpit from the outside."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARPIT = Path(os.environ.get("TARPIT_BIN", ROOT / "target/debug/tarpit")).resolve()

# Seconds after which any wait is a failure. Generous, because machines are noisy.
PATIENCE = 20


def program(name):
    """The path of a program. Debian keeps daemons off an ordinary user's PATH."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    assert path, f"{name} is missing; .ci/run installs and builds all that the suite needs"
    return path


def environment(extra=None):
    """Ours, without the settings that would configure tarpit or send a client elsewhere."""
    ambient = re.compile(r"TARPIT_.*|PG.*|REDISCLI_.*|.*_proxy", re.IGNORECASE)
    return {k: v for k, v in os.environ.items() if not ambient.fullmatch(k)} | {"LC_ALL": "C"} | (extra or {})


def run(name, *args, env=None, check=False, text=True, **options):
    """Runs a program to its end."""
    command = [program(name), *map(str, args)]
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    done = subprocess.run(command, env=environment(env), capture_output=True, text=text, timeout=PATIENCE, **options)
    assert not check or done.returncode == 0, f"{command} exited {done.returncode}: {done.stdout}{done.stderr}"
    return done


def wait_for(condition, what):
    """Returns the condition's first true value. `what` is text, or a function that gives it upon failure."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.01)
    return value


def free_ports(count):
    """For servers that cannot be told to use port 0."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def replace(path, text):
    """Changes a file in one step, so that no reader sees half of it."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.replace(path)


class Process:
    """A program in the background, with its output in a file. Leaving the `with` block stops it."""

    def __init__(self, log_path, name, *args, env=None, stop_with=signal.SIGTERM, stdin=subprocess.DEVNULL, **options):
        self.log_path, self.stop_with = log_path, stop_with
        with log_path.open("wb") as log:
            command = [program(name), *map(str, args)]
            self.child = subprocess.Popen(command, env=environment(env), stdin=stdin, stdout=log, stderr=log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def running(self):
        return self.child.poll() is None

    def wait_until(self, condition, what):
        """Like `wait_for`, but fails at once if the program has ended."""

        def check():
            was_running = self.running
            value = condition()
            assert value or was_running, f"exited {self.child.returncode} before {what}:\n{self.log}"
            return value

        return wait_for(check, lambda: f"{what}:\n{self.log}")

    def wait_log(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.log), f"/{pattern}/ in the output")

    def send(self, line):
        self.child.stdin.write(f"{line}\n".encode())
        self.child.stdin.flush()

    def wait(self):
        """Ends the program's input, and returns its exit status."""
        if self.child.stdin:
            self.child.stdin.close()
        return self.child.wait(PATIENCE)

    def stop(self):
        self.child.send_signal(self.stop_with)
        try:
            return self.wait()
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()
            raise


def rule_file(upstream, *rules, **keys):
    """A file with one proxy, `test`. Each rule is written as for `--rule`."""
    lines = ["proxies:", "  test:"]
    for key, value in ({"listen": 0, "upstream": upstream} | keys).items():
        lines.append(f"    {key}: {json.dumps(value, default=str)}")
    lines.append(f"    rules: [{', '.join(f'{{ {rule} }}' for rule in rules)}]")
    return "\n".join(lines) + "\n"


class Tarpit(Process):
    """`tarpit run` on the text of a rule file, with every port and file of its own."""

    def __init__(self, folder, text, *flags, env=None):
        folder.mkdir(exist_ok=True)
        self.file, self.ports_file = folder / "rules.yaml", folder / "ports.json"
        self.file.write_text(text)
        self.ports_file.unlink(missing_ok=True)
        own = ["--admin", 0, "--ports-file", self.ports_file, "--state-dir", folder / "state"]
        super().__init__(folder / "tarpit.log", TARPIT, "run", self.file, *own, *flags, env=env)
        try:
            self.wait_until(self.ports_file.exists, "the ports file")
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        status = self.stop()
        # pytest shows this only for a test that failed.
        print(self.log)
        assert status == 0
        assert "panicked" not in self.log

    @property
    def ports(self):
        return json.loads(self.ports_file.read_text())

    @property
    def address(self):
        (address,) = self.ports["proxies"].values()
        return address

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def url(self, path="/", scheme="http"):
        return f"{scheme}://{self.address}{path}"

    def scrape(self):
        connection = http.client.HTTPConnection(self.ports["admin"], timeout=PATIENCE)
        try:
            connection.request("GET", "/metrics")
            answer = connection.getresponse()
            assert answer.status == 200
            return answer.read().decode()
        finally:
            connection.close()

    def samples(self, name, **labels):
        """The values of the series of `tarpit_NAME` that have these labels."""
        wanted = {(key, str(value)) for key, value in labels.items()}
        samples = re.findall(rf"^tarpit_{name}(?:{{(.*)}})? (\S+)$", self.scrape(), re.MULTILINE)
        return [float(value) for found, value in samples if wanted <= set(re.findall(r'(\w+)="([^"]*)"', found))]

    def metric(self, name, **labels):
        """Their sum. There must be at least one."""
        samples = self.samples(name, **labels)
        assert samples, f"no series matches {name}{labels}"
        return sum(samples)

    def expect(self, name, value, **labels):
        """Waits for a metric to equal a value: a caller can have its answer before the exchange is counted."""

        def describe():
            samples = re.findall(rf"^tarpit_{name}\b.*", self.scrape(), re.MULTILINE)
            return f"{name}{labels} to be {value}, among {samples}"

        wait_for(lambda: (samples := self.samples(name, **labels)) and sum(samples) == value, describe)

    def load(self, text):
        """Replaces the rule file, and returns once it is in force."""
        before = self.metric("config_reloads_total", result="success")
        replace(self.file, text)
        self.child.send_signal(signal.SIGHUP)
        self.wait_until(lambda: self.metric("config_reloads_total", result="success") > before, "a reload")


class Proxy(Tarpit):
    """A tarpit with one proxy, whose rules can be changed."""

    def __init__(self, folder, upstream, *rules, env=None, **keys):
        self.upstream, self.keys = upstream, keys
        super().__init__(folder, rule_file(upstream, *rules, **keys), env=env)

    def arm(self, *rules):
        self.load(rule_file(self.upstream, *rules, **self.keys))

    def lift(self):
        self.arm()


@dataclass
class Transfer:
    """What curl reports. `facts` has its `--write-out` variables."""

    exit: int
    status: int
    body: bytes
    headers: dict
    error: str
    facts: dict


def curl(url, *options, max_time=PATIENCE - 5):
    report = "%{stderr}%{json}\n%{header_json}"
    done = run("curl", "-q", "--silent", "--max-time", max_time, "--write-out", report, *options, url, text=False)
    facts, _, headers = done.stderr.decode().partition("\n")
    # Some versions write a missing status as 000, which is not JSON.
    facts = json.loads(re.sub(r'":000\b', '":0', facts))
    headers = {name: ", ".join(values) for name, values in json.loads(headers).items()}
    return Transfer(done.returncode, facts["response_code"], done.stdout, headers, facts["errormsg"] or "", facts)
