"""The examples in docs/control.md, as written, and `tarpit schema` in the hands of a real validator."""

import json
import re
import shlex
import signal
import time

import pytest
import yaml
from jsonschema import Draft202012Validator

from servers import HELLO
from support import ROOT, TARPIT, Tarpit, curl, run

BLOCKS = re.findall(r"^```text\n(.*?)^```$", (ROOT / "docs/control.md").read_text(), re.MULTILINE | re.DOTALL)
FILES = [*sorted(ROOT.glob("rules/*.yaml")), *sorted(ROOT.glob("examples/experiments/*.yaml"))]


@pytest.fixture
def tarpit(tmp_path, nginx):
    text = f"proxies: {{ inventory: {{ listen: 0, upstream: '{nginx.http}' }} }}\n"
    with Tarpit(tmp_path / "tarpit", text) as tarpit:
        yield tarpit


def commands(block, tarpit):
    """A block's lines as arguments, aimed at this tarpit. Its own commands also need TARPIT_ADMIN."""
    port = tarpit.ports["admin"].rpartition(":")[2]
    lines = [shlex.split(line.replace(":8474", f":{port}")) for line in block.splitlines()]
    return [[TARPIT if name == "tarpit" else name, *args] for name, *args in lines]


def rules(tarpit):
    return json.loads(curl(f"http://{tarpit.ports['admin']}/api/proxies/inventory").body)["rules"]


def test_every_example_has_a_test():
    assert [block.split()[0] for block in BLOCKS] == ["tarpit", "curl"]


def test_the_commands_hang_one_path_show_it_and_release_it(tarpit, spawn):
    inject, watch, clear = commands(BLOCKS[0], tarpit)
    env = {"TARPIT_ADMIN": tarpit.ports["admin"]}
    run(*inject, env=env, check=True)
    assert [rule["name"] for rule in rules(tarpit)] == ["stuck"]

    caller = spawn("curl", "-q", "--silent", "--output", "/dev/null", "-w", "%{http_code}", tarpit.url("/stock"))
    caller.wait_until(lambda: rules(tarpit)[0]["active"] == 1, "the request to hang")
    assert curl(tarpit.url()).body == HELLO

    watcher = spawn(*watch, env=env, stop_with=signal.SIGINT)
    watcher.wait_until(lambda: watcher.log.count("inventory") >= 2, "the status to repeat")
    assert "stuck" in watcher.log
    assert caller.running

    run(*clear, env=env, check=True)
    assert rules(tarpit) == []
    # nginx has no /stock, so this is its own answer.
    assert (caller.wait(), caller.log) == (0, "404")


def test_the_curl_example_delays_some_requests(tarpit):
    (put,) = commands(BLOCKS[1], tarpit)
    answer = json.loads(run(*put, check=True).stdout)
    assert (answer["name"], answer["fired"]) == ("slow", 0)

    # At one in ten, 300 requests all escape once in 10^13 runs.
    for _ in range(300):
        start = time.monotonic()
        assert curl(tarpit.url()).body == HELLO
        took = time.monotonic() - start
        if rules(tarpit)[0]["fired"]:
            break
    assert rules(tarpit)[0]["fired"] == 1
    assert took >= 0.2


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(run(TARPIT, "schema", check=True).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_both_kinds_of_file_are_found():
    assert {path.parent.name for path in FILES} == {"rules", "experiments"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_schema_accepts(validator, path):
    validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("rules/slow-dependency.yaml", "proxies:", "proxys:"),
        ("rules/slow-dependency.yaml", "upstream:", "upstraem:"),
        ("rules/slow-dependency.yaml", "delay:", "dealy:"),
        ("examples/experiments/demo.yaml", "workers:", "wokers:"),
        ("examples/experiments/demo.yaml", "hang: request", "hang: reqest"),
        ("examples/experiments/demo.yaml", "success:", "sucess:"),
    ],
)
def test_the_schema_refuses_a_misspelling(validator, name, right, wrong):
    text = (ROOT / name).read_text()
    assert right in text
    assert not validator.is_valid(yaml.safe_load(text.replace(right, wrong, 1)))
