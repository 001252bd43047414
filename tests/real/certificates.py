"""Certificates made with openssl at test time, so that none expires in the repository."""

from dataclasses import dataclass
from pathlib import Path

from support import run

EC = ("ecparam", "-name", "prime256v1", "-genkey", "-noout")


@dataclass
class Identity:
    cert: Path
    key: Path

    @property
    def yaml(self):
        """As `tls` and `upstream_tls` take it."""
        return {"cert": self.cert, "key": self.key}

    @property
    def curl(self):
        return ["--cert", self.cert, "--key", self.key]


def certify(folder, name, keygen, *options):
    made = Identity(folder / f"{name}.crt", folder / f"{name}.key")
    made.key.write_text(run("openssl", *keygen, check=True).stdout)
    request = ["req", "-x509", "-config", "/dev/null", "-days", 2, "-subj", f"/CN={name}"]
    run("openssl", *request, "-key", made.key, "-out", made.cert, *options, check=True)
    return made


def self_signed(folder, name):
    """As `openssl req -x509` makes one by default: marked as a CA."""
    extensions = ["-addext", "basicConstraints=critical,CA:TRUE", "-addext", "subjectAltName=DNS:localhost"]
    return certify(folder, name, EC, *extensions)


class Authority:
    def __init__(self, folder, name):
        self.folder = folder
        extensions = ["-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign"]
        own = certify(folder, name, EC, *extensions)
        self.cert, self.key = own.cert, own.key

    def issue(self, name, names="DNS:localhost,IP:127.0.0.1", keygen=EC):
        extensions = ["-addext", f"subjectAltName={names}", "-addext", "extendedKeyUsage=serverAuth,clientAuth"]
        return certify(self.folder, name, keygen, "-CA", self.cert, "-CAkey", self.key, *extensions)
