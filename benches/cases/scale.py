"""Large configurations and long experiments, each at two sizes."""

import json
import signal
import time
from collections.abc import Callable, Iterator

import measure
import servers
from rig import HOST, Failure, Rig
from servers import SMALL_REPLY, TARPIT, Json, Origin
from tables import Figure

TENTH = "tarpit at a tenth"
# Ten times the job may take ten times as long, and a little more for the caches.
LINEAR = {TENTH: 15.0}


def _ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def _configuration(origin: Origin, port: int, proxies: int, rules: int, version: int) -> str:
    def proxy(n: int) -> Json:
        own = [{"match": {"path": f"/v{version}/{n}/*/{rule}"}, "delay": "1s"} for rule in range(rules)]
        return {"listen": 0 if n else port, "upstream": f"{HOST}:{origin.port}", "rules": own}

    return json.dumps({"proxies": {f"p{n}": proxy(n) for n in range(proxies)}}, indent=1)


def _life(rig: Rig, origin: Origin, proxies: int, rules: int) -> dict[str, float]:
    port, admin, figures = rig.free_port(), rig.free_port(), {}
    file = rig.write(".json", _configuration(origin, port, proxies, rules, 0))
    figures["`check`, ms"] = _ms(lambda: rig.run([rig.tarpit, "check", file], 120, rig.proxy_core))
    with rig.spawn([rig.tarpit, "run", file, "--threads", 1, "--admin", admin], rig.proxy_core) as process:
        proxy = servers.Proxy(process, port, admin)
        figures["Start, ms"] = _ms(lambda: process.wait_until("become ready", proxy.is_ready, pause=0.002))
        figures["Resident MiB"] = process.resident_kib() / 1024
        figures["A scrape, ms"] = _ms(lambda: servers.call(admin, "/metrics"))
        figures["`status`, ms"] = _ms(lambda: rig.run([rig.tarpit, "status", "--admin", admin], 120))
        figures["`inject`, ms"] = _ms(lambda: servers.call(admin, "/api/proxies/p0/rules", {"delay": "0ms"}, "POST"))
        load = ["wrk", "-t1", "-c8", "-d1h", f"http://{HOST}:{port}{SMALL_REPLY}"]
        with rig.spawn(load, rig.load_core) as caller:
            file.write_text(_configuration(origin, port, proxies, rules, 1))
            process.child.send_signal(signal.SIGHUP)

            def has_reloaded() -> bool:
                with process.log.open("rb") as log:
                    log.seek(-60, 2)
                    return b"reloaded" in log.read()

            figures["Replacing every rule under load, ms"] = _ms(
                lambda: process.wait_until("reload", has_reloaded, pause=0.002)
            )
            caller.child.send_signal(signal.SIGINT)
            caller.child.wait()
            if errors := [line for line in caller.output().splitlines() if "errors" in line or "Non-2xx" in line]:
                raise Failure(f"the reload harmed traffic: {errors}")
    return figures


def _at_two_sizes(rig: Rig, measured: Callable[[int], dict[str, float]]) -> Iterator[Figure]:
    samples = measure.interleave(rig, [TARPIT, TENTH], lambda name: measured(10 if name == TARPIT else 1))
    for title in samples[TARPIT][0]:
        yield Figure(title, {name: [one[title] for one in rounds] for name, rounds in samples.items()}, LINEAR)


def many_proxies(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """1,000 proxies with two rules each, against 100."""
    return _at_two_sizes(rig, lambda times: _life(rig, origin, 100 * times, 2))


def many_rules(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """9,000 rules with wildcards on one proxy, against 900."""
    return _at_two_sizes(rig, lambda times: _life(rig, origin, 1, 900 * times))


def report(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The reports of an experiment with 20 loads and 100 phases, against 10 phases."""

    def measured(times: int) -> dict[str, float]:
        experiment = {
            "services": {f"s{n}": {"routes": {"/": []}} for n in range(20)},
            "load": {f"l{n}": {"to": f"s{n}/", "rate": "20/s"} for n in range(20)},
            "phases": [{"name": f"p{n}", "for": "100ms"} for n in range(10 * times)],
        }
        file, page = rig.write(".json", json.dumps(experiment)), rig.write(".html")
        reports = ["--html", page, "--json", rig.write(".json"), "--junit", rig.write(".xml")]
        took = _ms(lambda: rig.run([rig.tarpit, "experiment", file, "--admin", "off", *reports], 120, rig.proxy_core))
        return {"Time beyond its phases, ms": took - 1000 * times, "The page, KiB": page.stat().st_size / 1024}

    return _at_two_sizes(rig, measured)


CASES = [many_proxies, many_rules, report]
