"""Fifteen minutes of load, faults and reloads."""

import json
import os
import random
import re
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack

import servers
from rig import HOST, Failure, Rig
from servers import SMALL_REPLY, TARPIT, Json, Origin
from tables import Bound, Figure

MINUTES = 15
_FAULTS: list[Json] = [
    {"delay": {"min": "1ms", "max": "300ms"}},
    {"hang": "request"},
    {"hang": {"at": "response", "bytes": 10}},
    {"reset": "response"},
    {"close": {"at": "response", "bytes": 10}},
    {"respond": 503},
    {"throttle": "10KB/s"},
    {"drip": {"size": 10, "gap": "10ms"}},
    {"corrupt": "framing"},
    {"starve": {"workers": 2, "hold": "20ms"}},
]
_GUARDS: list[Json] = [{"timeout": "100ms"}, {"retry": 2}, {"bulkhead": 4}, {"breaker": "50%"}]


def soak(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """Two workers serve unfaulted HTTP/1.1, HTTP/2 and TCP beside faulted and spooled traffic, for 15 minutes.

    The file's rules and guards change twice a second, and so does a rule of the API's. Each figure compares the median
    of the last three minutes with that of the third to fifth.
    """
    chance, web, raw, admin = random.Random(1), rig.free_port(), rig.free_port(), rig.free_port()
    marked = {"match": {"path": "/faulted"}}
    spool = {"match": {"path": "/spooled"}, "spool": {"dir": str(rig.folder / "soak"), "keep": "5s"}}

    def configuration() -> str:
        rules = [{"name": f"r{n}", "chance": "30%", **marked, **chance.choice(_FAULTS)} for n in range(3)]
        guards = [spool, *({**marked, **guard} for guard in chance.sample(_GUARDS, 2))]
        proxies = {
            "web": {"listen": web, "upstream": f"{HOST}:{origin.port}", "rules": rules, "guards": guards},
            "raw": {"listen": raw, "upstream": f"tcp://{HOST}:{origin.port}"},
        }
        return json.dumps({"proxies": proxies})

    file = rig.write(".json", configuration())
    command = [rig.tarpit, "run", file, "--threads", 2, "--admin", admin, "--log-level", "warn"]
    with rig.spawn(command, rig.proxy_core, rig.load_core) as process, ExitStack() as stack:
        process.wait_for_port(raw)
        seconds, paced = MINUTES * 60, rig.write(".lua", "function delay() return 20 end")
        steady = ["h2load", f"--duration={seconds}", "-c8", "--rps=50"]
        unfaulted = [
            stack.enter_context(rig.spawn([*steady, *flags, f"http://{HOST}:{port}{path}"], rig.load_core))
            for port, path, flags in (
                (web, SMALL_REPLY, ["--h1"]),
                (web, SMALL_REPLY, ["-m8"]),
                (raw, SMALL_REPLY, ["--h1"]),
                (web, "/spooled", ["--h1", "-c2"]),
            )
        ]
        samples, start = [], time.monotonic()
        while time.monotonic() - start < seconds:
            # Each of these leaves with its calls in flight.
            faulted = ["wrk", "-t1", "-c32", "-d1h", "-s", paced, f"http://{HOST}:{web}/faulted"]
            with rig.spawn(faulted, rig.load_core):
                for _ in range(10):
                    rig.write(".json", configuration()).replace(file)
                    process.child.send_signal(signal.SIGHUP)
                    servers.call(admin, "/api/proxies/web/rules/api", {**marked, **chance.choice(_FAULTS)}, "PUT")
                    time.sleep(0.5)
            time.sleep(0.2)
            samples.append((process.resident_kib() / 1024, len(os.listdir(f"/proc/{process.child.pid}/fd"))))
        served = errors = 0
        for caller in unfaulted:
            caller.child.wait(60)
            counts = re.search(r"(\d+) succeeded, (\d+) failed", caller.output())
            if not counts:
                raise caller.failure("gave no counts")
            served, errors = served + int(counts[1]), errors + int(counts[2])
        faults = servers.metric(admin, "/metrics", "tarpit_faults_total")
        if not faults or not served:
            raise Failure("there was no traffic, or no fault")

    early = "tarpit early on"
    fifth = len(samples) // 5
    spans = {TARPIT: samples[-fifth:], early: samples[fifth * 2 // 3 :][:fifth]}
    for at, title in enumerate(["Resident MiB", "Descriptors"]):
        yield Figure(title, {name: [one[at] for one in span] for name, span in spans.items()}, {early: 1.1})
    none = Bound("0", lambda count: count == 0)
    yield Figure(f"Errors among {served:,} unfaulted requests", {TARPIT: [errors]}, bound=none, style=".0f")
    yield Figure("Faults fired", {TARPIT: [faults]}, style=",.0f")
