"""A remote experiment against one DNS name with many addresses. nss_wrapper gives it a hosts file of its own."""

import json

from support import TARPIT, free_ports, replace, rule_file, wait_for

EXPERIMENT = """
remote: { test: ["http://sidecars.test:%d"] }
phases: [{ name: outage, for: 1h, rules: { test: [{ name: down, respond: 503 }] } }]
"""


def test_every_address_of_a_name_is_armed_and_so_is_one_that_joins(tmp_path, spawn, nginx):
    (port,) = free_ports(1)
    addresses = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    rules, hosts, experiment, report = (tmp_path / name for name in ("rules.yaml", "hosts", "run.yaml", "report.json"))
    rules.write_text(rule_file(f"127.0.0.1:{nginx.ports[0]}"))
    experiment.write_text(EXPERIMENT % port)
    sidecars = [spawn(TARPIT, "run", rules, "--admin", f"{address}:{port}") for address in addresses]
    for sidecar in sidecars:
        sidecar.wait_log("listening")

    def publish(count):
        replace(hosts, "".join(f"{address} sidecars.test\n" for address in addresses[:count]))

    publish(2)
    resolver = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(hosts)}
    running = spawn(TARPIT, "experiment", experiment, "--admin", "off", "--json", report, env=resolver)
    for sidecar in sidecars[:2]:
        sidecar.wait_log("armed.*down")
    assert "down" not in sidecars[2].log

    publish(3)
    sidecars[2].wait_log("armed.*down")
    running.stop()
    assert f"127.0.0.3:{port} joined" in json.dumps(json.loads(report.read_text())["verdict"])
    wait_for(lambda: all("lifted" in sidecar.log for sidecar in sidecars), "every sidecar to be clean")
