"""dig and dnsmasq through dns://."""

import re

import pytest

from support import ROOT, Tarpit, free_ports, run


@pytest.fixture
def dnsmasq(spawn):
    (port,) = free_ports(1)
    flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/test/", f"--port={port}"]
    flags += ["--listen-address=127.0.0.1", "--bind-interfaces", "--host-record=db.test,shop.test,10.1.0.2,fd01::2"]
    spawn("dnsmasq", *flags).wait_log("started")
    return f"dns://127.0.0.1:{port}"


def dig(tarpit, *words):
    """The status and the addresses, or what went wrong."""
    out = run("dig", "@127.0.0.1", "-p", tarpit.port, "+time=1", "+tries=1", *words).stdout
    found = re.findall(r"status: (\w+)|^\S+\t+\d+\tIN\t\w+\t(\S+)|(timed out|connection refused)", out, re.MULTILINE)
    return " ".join(dict.fromkeys(map("".join, found)))


@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
def test_a_rule_takes_one_name_or_type(proxy, dnsmasq, transport):
    tarpit = proxy(dnsmasq, "match: { host: 'db.*', type: a }, respond: { error: NXDOMAIN }")
    assert dig(tarpit, transport, "DB.test") == "NXDOMAIN"
    assert dig(tarpit, transport, "db.test", "AAAA") == "NOERROR fd01::2"
    assert dig(tarpit, transport, "shop.test") == "NOERROR 10.1.0.2"
    assert [tarpit.metric("requests_total", code=code) for code in ("NXDOMAIN", "ok")] == [1, 2]
    for rule in ("hang: request", "discard: request", "discard: response", "delay: 3s", "outage: blackhole"):
        tarpit.arm(rule)
        assert dig(tarpit, transport, "shop.test") == "timed out", rule
    tarpit.arm("outage: refuse")
    assert dig(tarpit, transport, "shop.test") == "connection refused"
    tarpit.arm("delay: 100ms")
    assert dig(tarpit, transport, "shop.test") == "NOERROR 10.1.0.2"


def test_a_server_that_is_gone_gives_servfail(proxy):
    assert dig(proxy(f"dns://127.0.0.1:{free_ports(1)[0]}"), "db.test") == "SERVFAIL"


def test_the_ready_file_stops_all_look_ups(cleanup, tmp_path, dnsmasq):
    text = (ROOT / "rules/dns-outage.yaml").read_text().replace("dns://localhost:53", dnsmasq)
    text = text.replace("listen: 5300", "listen: 0").replace("start: 10s", "start: 0s")
    assert dig(cleanup.enter_context(Tarpit(tmp_path / "tarpit", text)), "db.test") == "timed out"
