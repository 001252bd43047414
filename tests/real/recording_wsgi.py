"""gunicorn's application. recording_servers.py describes the files that it reads and writes."""

import hashlib
import re
from pathlib import Path


def application(environ, start_response):
    method, target = environ["REQUEST_METHOD"], environ["RAW_URI"]
    digest = hashlib.sha256(environ["wsgi.input"].read()).hexdigest()
    keys = [key for key in environ if key.startswith(("HTTP_", "CONTENT_"))]
    headers = [f"{key.removeprefix('HTTP_').replace('_', '-').lower()}: {environ[key]}" for key in keys]
    with open("record", "a", encoding="latin-1") as record:
        print(
            environ["REMOTE_PORT"], environ["SERVER_PROTOCOL"], method, target, digest, *headers, sep="\t", file=record
        )

    answer = re.split("[/?]", target)[1]
    origin = f"{environ['wsgi.url_scheme']}://{environ['HTTP_HOST']}"
    status, *head = Path(f"answers/{answer}.head").read_text("latin-1").replace("ORIGIN", origin).split("\n")
    start_response(status, [tuple(line.split(": ")) for line in head])
    if method != "HEAD":
        yield Path(f"answers/{answer}.body").read_bytes()
    if answer == "crash":
        raise RuntimeError("the application crashed")
