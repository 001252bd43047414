"""Measures tarpit beside HAProxy and nginx, and beside Envoy and Toxiproxy when they are on PATH.

Needs Linux, two cores, haproxy, nginx, wrk, h2load and openssl, and for `databases` PostgreSQL and Redis. Each proxy
has one thread on one core, and the load and the origin share another. Tables go to stdout and progress to stderr. Exit
status is 1 if a case could not be measured, and 2 if the run could not start; a missed target shows only in its table.
"""

import argparse
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
from http.client import HTTPException
from pathlib import Path

from cases import CASES, USUAL
from measure import progress
from rig import Failure, Rig, find, limit_descriptors
from servers import OPTIONAL, start_origin
from tables import table


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tarpit", type=Path, metavar="PATH", help="the binary to measure (default: a release build)")
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="rounds for each proxy (default: 5)")
    parser.add_argument(
        "--seconds", type=positive, default=3, metavar="S", help="length of a round, where not fixed (default: 3)"
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all but soak)")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; the cases are {', '.join(CASES)}")
    return arguments


def build() -> Path:
    # Cargo names the binary, since the target folder can be configured.
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    result = subprocess.run(command, cwd=Path(__file__).resolve().parent.parent, stdout=subprocess.PIPE, check=False)
    if result.returncode == 0:
        for message in map(json.loads, result.stdout.splitlines()):
            if message.get("executable") and message["target"]["name"] == "tarpit":
                return Path(message["executable"])
    raise Failure("cargo did not build tarpit")


def run_case(rig: Rig, name: str) -> bool:
    progress(f"{name}:")
    case = CASES[name]
    try:
        with start_origin(rig) as origin:
            result, measured = table(list(case(rig, origin))), True
    except (Failure, OSError, HTTPException) as error:
        progress(f"  failed: {error}")
        result, measured = f"**Failed**, so there is no figure:\n\n```text\n{str(error).strip()}\n```", False
    print(f"\n## {name}\n\n{inspect.getdoc(case)}\n\n{result}", flush=True)
    return measured


def run(arguments: argparse.Namespace) -> bool:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise Failure("two cores are needed")
    if missing := [tool for tool in ("haproxy", "nginx", "wrk", "h2load", "openssl") if not find(tool)]:
        raise Failure(f"not installed: {', '.join(missing)}")
    tarpit: Path = (arguments.tarpit or build()).resolve()
    if not find(str(tarpit)):
        raise Failure(f"{tarpit} is not a program")
    limit_descriptors()

    print(f"Rounds: {arguments.rounds} of {arguments.seconds} s. A value is their median, unless it says otherwise.")
    for peer, program in OPTIONAL.items():
        if not find(program):
            print(f"{peer} is left out: `{program}` is not on PATH.", flush=True)
    with tempfile.TemporaryDirectory(prefix="tarpit-bench-") as folder:
        rig = Rig(tarpit, arguments.rounds, arguments.seconds, cores[1], cores[0], Path(folder))
        measured = [run_case(rig, name) for name in arguments.cases or USUAL]
    return all(measured)


def main() -> int:
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def stop(number: int, _frame: object) -> None:
        # A second Ctrl-C must not cut the clean-up short.
        for other in signals:
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in signals:
        signal.signal(number, stop)
    try:
        return 0 if run(parse_arguments()) else 1
    except (Failure, OSError) as error:
        progress(f"error: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
