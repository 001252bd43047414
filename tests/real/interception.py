"""Runs tarpit around programs as an ordinary user does, and inside network namespaces of the test's own."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import TARPIT, Process, run

SOURCES = Path(__file__).parent / "intercepted"
# The interpreter of the tests may lie where an ordinary user cannot read.
PYTHON = "/usr/bin/python3"
IS_ROOT = os.geteuid() == 0
AS_ROOT = [] if IS_ROOT else ["sudo"]
NOBODY = 65534


def as_user(uid):
    return ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"]


AS_USER = as_user(NOBODY) if IS_ROOT else []


@contextmanager
def open_folder():
    """A folder that any user can use, unlike pytest's."""
    with tempfile.TemporaryDirectory(prefix="tarpit-intercept-") as name:
        os.chmod(name, 0o777)
        yield Path(name)


class Tools:
    """tarpit and the test programs, where any user can run them."""

    def __init__(self, folder):
        self.folder, self.tarpit = folder, folder / "tarpit"
        shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
        shutil.copy(TARPIT, self.tarpit)
        go = {"CGO_ENABLED": "0", "GOCACHE": str(folder / "go-cache")}
        with Process(folder / "go.log", "go", "build", "-o", "get", "get.go", cwd=folder, env=go) as build:
            assert build.child.wait(300) == 0, build.log
        run("javac", "-d", folder, folder / "Get.java", check=True)

    def denying(self, syscall):
        return [PYTHON, self.folder / "deny.py", syscall]


class Launcher:
    """Starts tarpit in `folder`, behind `prefix`."""

    def __init__(self, tools, folder, cleanup, prefix):
        self.tools, self.folder, self.cleanup = tools, folder, cleanup
        self.prefix = [*prefix, "env", f"HOME={folder}"]

    def run(self, *args, env=None):
        return run(*self._words(args, env), cwd=self.folder)

    def script(self, text, *flags, env=None):
        """Runs a shell script in which `tarpit` steers the tarpit that is around it."""
        script = f'tarpit() {{ {self.tools.tarpit} "$@"; }}\n{text}'
        return self.run("run", "--admin", 0, *flags, "--", "sh", "-ec", script, env=env)

    def start(self, *args, env=None):
        """A `tarpit run` in the background."""
        ports = self.folder / "ports.json"
        words = self._words(["run", "--admin", 0, "--ports-file", ports, *args], env)
        process = self.cleanup.enter_context(Process(self.folder / "tarpit.log", *words, cwd=self.folder))
        process.wait_until(ports.exists, "the ports file")
        self.ports = json.loads(ports.read_text())
        return process

    def steer(self, *args):
        done = self.run(*args, "--admin", self.ports["admin"])
        assert done.returncode == 0, done.stderr
        return done.stdout

    def proxies(self):
        return {proxy["name"]: proxy for proxy in json.loads(self.steer("status", "--json"))["proxies"]}

    def calls(self):
        """Each caller, destination and protocol."""
        intercepts = {name: proxy["intercept"] for name, proxy in self.proxies().items()}
        return {(c, name, p) for name, one in intercepts.items() for c in one["callers"] for p in one["protocols"]}

    def _words(self, args, env):
        return [*self.prefix, *(f"{name}={value}" for name, value in (env or {}).items()), self.tools.tarpit, *args]


class Host:
    """A network namespace with its own hosts file and resolver settings. Nothing in it can reach the machine."""

    def __init__(self, folder, cleanup, name, hosts="", name_server="127.0.0.1"):
        self.folder, self.cleanup, self.name = folder, cleanup, name
        files = {"hosts": f"127.0.0.1 localhost\n{hosts}", "resolv.conf": f"nameserver {name_server}\n"}
        for file, text in files.items():
            (folder / f"{name}.{file}").write_text(text)
        mounts = "".join(f"mount --bind {folder}/{name}.{file} /etc/{file}; " for file in files)
        script = f"ip link set lo up; {mounts}echo holder $$; exec sleep 600"
        holder = Process(folder / f"{name}.log", *AS_ROOT, "unshare", "--net", "--mount", "sh", "-ec", script)
        self.pid = cleanup.enter_context(holder).wait_log(r"holder (\d+)")[1]
        self.prefix = [*AS_ROOT, "nsenter", "--target", self.pid, "--net", "--mount", f"--wd={folder}"]

    def run(self, *args, **options):
        return run(*self.prefix, *args, **options)

    def shell(self, script):
        return self.run("sh", "-ec", script, check=True).stdout

    def spawn(self, log, *args):
        return self.cleanup.enter_context(Process(self.folder / f"{self.name}-{log}.log", *self.prefix, *args))

    def link(self, other, own_addresses, other_addresses):
        self.shell(f"ip link add eth0 type veth peer name eth0 netns {other.pid}")
        for host, addresses in ((self, own_addresses), (other, other_addresses)):
            adds = "".join(f"ip address add {one} dev eth0{' nodad' * (':' in one)}; " for one in addresses)
            host.shell(f"{adds}ip link set eth0 up")
