"""Real servers on loopback, each in a folder of its own."""

import os
import pwd
import random
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import Process, accepts, free_ports, run

HELLO = b"hello from nginx\n"
SMALL = random.Random(1).randbytes(8 * 1024)
LARGE = random.Random(2).randbytes(3 * 1024 * 1024)

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 1000; }}
http {{
    log_format brief '$request_uri $status';
    access_log access.log brief;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    client_max_body_size 0;
    keepalive_requests 100000;
    ssl_protocols TLSv1.2 TLSv1.3;
    ssl_certificate {server.cert};
    ssl_certificate_key {server.key};
    ssl_client_certificate {ca};
    server {{ listen 127.0.0.1:{0}; include site.conf; }}
    server {{ listen 127.0.0.1:{1} http2; include site.conf; }}
    server {{ listen 127.0.0.1:{2} ssl http2; include site.conf; }}
    server {{ listen 127.0.0.1:{3} ssl; include site.conf; }}
    server {{ listen 127.0.0.1:{4} ssl http2; ssl_verify_client on; include site.conf; }}
}}
"""

# The x-seen headers tell a test how its request reached nginx.
SITE = """
root www;
add_header x-seen-protocol $server_protocol always;
add_header x-seen-host $host always;
add_header x-seen-sni $ssl_server_name always;
add_header x-seen-client $ssl_client_s_dn always;
location /uploads/ { dav_methods PUT; create_full_put_path on; }
location /empty { return 204; }
location /gzip { gzip on; gzip_types *; try_files /large =404; }
location /trailer { add_trailer x-checksum abc; return 200 body; }
"""


class Nginx(Process):
    """Serves /, /small and /large, and takes a PUT under /uploads/. Its attributes are `upstream` values."""

    def __init__(self, folder, ca, server):
        self.folder, self.www = folder, folder / "www"
        self.www.mkdir()
        for name, content in {"index.html": HELLO, "small": SMALL, "large": LARGE}.items():
            (self.www / name).write_bytes(content)
        self.ports = free_ports(5)
        self.http, self.h2c = f"http://127.0.0.1:{self.ports[0]}", f"h2c://127.0.0.1:{self.ports[1]}"
        self.https, self.https_http1, self.https_mutual = (f"https://localhost:{port}" for port in self.ports[2:])
        (folder / "site.conf").write_text(SITE)
        (folder / "nginx.conf").write_text(NGINX.format(*self.ports, ca=ca, server=server))
        super().__init__(folder / "nginx.log", "nginx", "-p", folder, "-c", folder / "nginx.conf")

    def served(self, target):
        """How many requests for this path and query nginx has finished."""
        return [line.split()[0] for line in (self.folder / "access.log").read_text().splitlines()].count(target)


@contextmanager
def nginx(folder, ca, server):
    with Nginx(folder, ca, server) as process:
        process.wait_until(lambda: all(map(accepts, process.ports)), "nginx to listen")
        yield process


@contextmanager
def redis(folder):
    """Yields the port."""
    (port,) = free_ports(1)
    options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    with Process(folder / "redis.log", "redis-server", *options) as process:
        process.wait_log("Ready to accept connections")
        yield port


@contextmanager
def postgres(server):
    """Yields the port of a server that trusts the user `test`, asks `scram` for a password, and offers TLS."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert versions, "PostgreSQL is missing; .ci/run installs it"
    programs = versions[-1].parent
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
    with tempfile.TemporaryDirectory(prefix="tarpit-postgres-") as name:
        folder, options = Path(name), {"cwd": name}
        for source, copy in ((server.cert, folder / "server.crt"), (server.key, folder / "server.key")):
            copy.write_bytes(source.read_bytes())
            copy.chmod(0o600)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, *folder.iterdir()):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        run(programs / "initdb", "--no-sync", "--auth=trust", "--username=test", "data", check=True, **options)
        access = folder / "data/pg_hba.conf"
        access.write_text("host all scram 127.0.0.1/32 scram-sha-256\n" + access.read_text())
        (port,) = free_ports(1)
        flags = ["-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "--fsync=off", "--ssl=on"]
        flags += [f"--ssl_cert_file={folder}/server.crt", f"--ssl_key_file={folder}/server.key"]
        with Process(folder / "log", programs / "postgres", *flags, stop_with=signal.SIGINT, **options) as process:
            process.wait_log("ready to accept connections")
            yield port


@contextmanager
def mariadb(folder, server):
    """Yields the port of a server that offers TLS, with the database `shop` and the user `test`, password `secret`."""
    (port,) = free_ports(1)
    common = ["--no-defaults", f"--datadir={folder}/data", f"--user={pwd.getpwuid(os.geteuid()).pw_name}"]
    with Process(folder / "install.log", "mariadb-install-db", *common, "--skip-test-db") as install:
        assert install.child.wait(120) == 0, install.log
    setup = folder / "setup.sql"
    setup.write_text("create database shop;\ngrant all on *.* to test@'127.0.0.1' identified by 'secret';\n")
    flags = [f"--port={port}", "--bind-address=127.0.0.1", f"--socket={folder}/s", f"--init-file={setup}"]
    flags += [f"--ssl-cert={server.cert}", f"--ssl-key={server.key}", "--skip-name-resolve", "--max-allowed-packet=64M"]
    with Process(folder / "log", "mariadbd", *common, *flags, "--innodb-flush-log-at-trx-commit=0") as process:
        process.wait_log("ready for connections")
        yield port
