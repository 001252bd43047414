"""The shell example of docs/running.md."""

import os
import re

import pytest

from servers import HELLO
from support import ROOT, TARPIT, program, run


@pytest.fixture
def example(tmp_path, nginx):
    """Runs it with one edit, and on ports that nothing else can be using."""
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/running.md").read_text(), re.DOTALL)
    (tmp_path / "tarpit").symlink_to(program(TARPIT))
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "TARPIT_ADMIN": "0"}

    def start(old="", new=""):
        assert "localhost:8080" in script and old in script
        return run(
            "sh", "-c", script.replace("localhost:8080", f"localhost:{nginx.ports[0]}").replace(old, new), env=env
        )

    return start


def test_the_example_succeeds(example):
    done = example()
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(HELLO.decode()) == 1
    names, values = re.search(r"^proxy +(exchanges.*)\ndefault +(.*)", done.stdout, re.MULTILINE).groups()
    counts = {name: int(value) for name, value in zip(names.split(), values.split(), strict=True) if value != "0"}
    assert counts == {"exchanges": 2, "forwarded": 1, "injected": 1}


def test_the_example_fails_if_its_rule_never_fires(example):
    done = example("every: 2", "every: 3")
    assert done.returncode == 1
    assert done.stdout.count(HELLO.decode()) == 2


def test_the_summary_counts_what_a_guard_did(example):
    done = example("--require-fired", "--guard 'retry: { attempts: 2 }'")
    assert done.stdout.count(HELLO.decode()) == 2
    assert re.search(r"^default +retry .* 1$", done.stdout, re.MULTILINE), done.stdout
