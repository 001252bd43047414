"""Starts pinned processes, reads what they use, and cleans up after them."""

import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

HOST = "127.0.0.1"
DESCRIPTORS = 20_000


class Failure(Exception):
    """The run cannot yield a figure that deserves trust."""


def find(program: str) -> str | None:
    # Debian keeps nginx and haproxy off an ordinary user's PATH.
    return shutil.which(program) or shutil.which(program, path="/usr/sbin")


def limit_descriptors() -> None:
    """Gives this process, and so all that it starts, the same limit on every machine that allows it."""
    limit = min(DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


@dataclass(frozen=True)
class Process:
    """A program and its workers, which share a process group."""

    name: str
    child: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, problem: str) -> Failure:
        return Failure(f"{self.name} {problem}\n{self.output()[-2000:]}".strip())

    def check_alive(self) -> None:
        if self.child.poll() is not None:
            raise self.failure(f"exited with status {self.child.returncode}")

    def wait_until(self, what: str, done: Callable[[], bool], seconds: float = 60, pause: float = 0.05) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            self.check_alive()
            if time.monotonic() > deadline:
                raise self.failure(f"did not {what} within {seconds:g} s")
            time.sleep(pause)

    def wait_for_port(self, port: int) -> None:
        def listening() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        self.wait_until("listen", listening)

    def cpu_seconds(self) -> float:
        # The ID that clock_getcpuclockid(3) gives: unlike /proc, it has nanoseconds and counts ended threads.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._pids())

    def resident_kib(self) -> int:
        return self._status("VmRSS")

    def peak_kib(self) -> int:
        return self._status("VmHWM")

    def threads(self) -> int:
        return self._status("Threads")

    def _status(self, key: str) -> int:
        lines = (line for pid in self._pids() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))

    def _pids(self) -> list[int]:
        self.check_alive()
        pids = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.child.pid:
                    pids.append(pid)
        return pids


@dataclass(frozen=True)
class Rig:
    """The settings of a run, and the folder and ports that it uses."""

    tarpit: Path
    rounds: int
    seconds: int
    proxy_core: int
    load_core: int
    folder: Path
    ports: set[int] = field(default_factory=set)

    def free_port(self) -> int:
        while True:
            with socket.create_server((HOST, 0)) as probe:
                port: int = probe.getsockname()[1]
            if port not in self.ports:
                self.ports.add(port)
                return port

    def write(self, suffix: str, text: str = "") -> Path:
        descriptor, path = tempfile.mkstemp(suffix, dir=self.folder)
        with open(descriptor, "w") as file:
            file.write(text)
        return Path(path)

    @contextmanager
    def spawn(self, command: Sequence[object], *cores: int) -> Iterator[Process]:
        program, *arguments = map(str, command)
        path = find(program)
        if path is None:
            raise Failure(f"{program} is not installed")
        log = self.write(".log")
        with ExitStack() as stack:
            # Set here and inherited, so that no thread of the child ever sees another core.
            os.sched_setaffinity(0, cores)
            try:
                child = subprocess.Popen(
                    [path, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=stack.enter_context(log.open("wb")),
                    stderr=subprocess.STDOUT,
                    env={name: value for name, value in os.environ.items() if not name.startswith("TARPIT_")},
                    start_new_session=True,
                )
                stack.callback(_kill, child)
            finally:
                os.sched_setaffinity(0, {self.load_core})
            yield Process(Path(program).name, child, log)

    def run(self, command: Sequence[object], timeout: float, core: int | None = None) -> str:
        """Runs a tool, on the load core unless told otherwise, and returns its output."""
        with self.spawn(command, self.load_core if core is None else core) as process:
            # `wait` with a timeout polls, which would round a tool's time up by as much as 50 ms.
            with open(os.pidfd_open(process.child.pid), "rb") as ended:
                if not select.select([ended], [], [], timeout)[0]:
                    raise process.failure(f"did not end within {timeout:g} s")
            status = process.child.wait()
            if status != 0:
                raise process.failure(f"exited with status {status}")
            return process.output()


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
