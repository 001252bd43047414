"""Real clients that make the same calls, and record each answer as they saw it.

A client runs in a folder of its own. `calls` has a line for each call, with tabs between its name, method, target,
framing and each header, and `NAME.sent` has its body. The client writes `NAME.body`, and `NAME.head` with the status
line and the headers. If the call fails, `NAME.head` has one line that starts with `error`.
"""

import http.client
import json
import os
import socket
from contextlib import closing
from dataclasses import dataclass

import requests

from recording_servers import HERE, JVM
from support import PATIENCE, run

EXPECT, CHUNKED = "Expect: 100-continue", "Transfer-Encoding: chunked"


@dataclass
class Call:
    """`framing` is none, length, expect or chunked. `status` is None where a client or a server may refuse."""

    name: str
    status: int | None
    method: str
    target: str
    headers: tuple = ()
    framing: str = "none"
    body: bytes = b""


def prepare(folder, calls):
    lines = ["\t".join([call.name, call.method, call.target, call.framing, *call.headers]) for call in calls]
    (folder / "calls").write_text("\n".join(lines), "latin-1")
    for call in calls:
        (folder / f"{call.name}.sent").write_bytes(call.body)
        (folder / f"{call.name}.body").touch()


def save(folder, call, head, body=b""):
    (folder / f"{call.name}.head").write_text("\n".join(head), "latin-1")
    (folder / f"{call.name}.body").write_bytes(body)


def node(mode, folder, calls, origin, ca):
    run("node", HERE / "recording_client.mjs", mode, origin, ca, cwd=folder, check=True)


def java(mode, folder, calls, origin, ca):
    """Needs RecordingClient.class in the folder above."""
    run("java", *JVM, "-cp", folder.parent, "RecordingClient", mode, origin, ca, cwd=folder, check=True)


def curl(mode, folder, calls, origin, ca):
    """Follows redirects and keeps cookies."""

    # curl 7.88 cannot reuse a connection that it opened with prior knowledge, even for a redirect.
    reuses = mode != "--http2-prior-knowledge"

    def options(call):
        words = [mode, "--silent", "--cacert", ca, "--globoff", "--path-as-is", "--cookie", ""]
        words += ["--location"] if reuses else []
        # With --head, curl writes the head in place of a body.
        body = os.devnull if call.method == "HEAD" else f"{call.name}.body"
        words += ["--dump-header", f"{call.name}.head", "--output", body]
        words += ["--write-out", f"%{{onerror}}{call.name} %{{exitcode}}\n"]
        words += {"GET": [], "POST": [], "HEAD": ["--head"]}.get(call.method, ["--request", call.method])
        words += ["--data-binary", f"@{call.name}.sent"] if call.framing != "none" else []
        extra = {"expect": [EXPECT], "chunked": ["Expect:", CHUNKED]}
        for header in (*call.headers, *extra.get(call.framing, ["Expect:"])):
            words += ["--header", header]
        return [*words, origin + call.target]

    for batch in [calls] if reuses else [[call] for call in calls]:
        words = [word for call in batch for word in ("--next", *options(call))][1:]
        for name, code in map(str.split, run("curl", "-q", *words, cwd=folder).stdout.splitlines()):
            (folder / f"{name}.head").write_text(f"error {code}")


def nghttp(_, folder, calls, origin, ca):
    for call in calls:
        options = [f"--header={header}" for header in (f":method: {call.method}", *call.headers)]
        options += [f"--data={call.name}.sent"] if call.framing != "none" else []
        options += {"expect": ["--expect-continue"], "chunked": ["--no-content-length"]}.get(call.framing, [])
        done = run("nghttp", "--har=har", *options, origin + call.target, cwd=folder, text=False)
        if done.returncode or b"not processed" in done.stderr or b"Could not parse" in done.stderr:
            save(folder, call, [f"error {done.returncode}"])
        else:
            response = json.loads((folder / "har").read_text("latin-1"))["log"]["entries"][0]["response"]
            headers = [f"{header['name']}: {header.get('value', '')}" for header in response["headers"]]
            save(folder, call, [f"HTTP/2 {response['status']}", *headers], done.stdout)


def python_head(response, headers):
    status = f"HTTP/{response.version / 10} {response.status} {response.reason}"
    return [status, *(f"{name}: {value}" for name, value in headers.items())]


def http_client(mode, folder, calls, origin, ca):
    """In the mode `half-close` it sends a FIN after each request, as `nc -N` does."""
    with closing(http.client.HTTPConnection(origin.removeprefix("http://"), timeout=PATIENCE)) as connection:
        for call in calls:
            length = f"Content-Length: {len(call.body)}"
            framing = {"length": [length], "expect": [length, EXPECT], "chunked": [CHUNKED]}
            try:
                connection.putrequest(call.method, call.target)
                for header in (*call.headers, *framing.get(call.framing, [])):
                    connection.putheader(*header.split(": "))
                connection.endheaders(call.body, encode_chunked=call.framing == "chunked")
                if mode == "half-close":
                    connection.sock.shutdown(socket.SHUT_WR)
                response = connection.getresponse()
                save(folder, call, python_head(response, response.headers), response.read())
            except (OSError, http.client.HTTPException) as error:
                save(folder, call, [f"error {type(error).__name__}"])
                connection.close()
            if mode == "half-close":
                connection.close()


def requests_session(_, folder, calls, origin, ca):
    """Follows redirects and keeps cookies."""
    with requests.Session() as session:
        session.trust_env, session.verify = False, str(ca)
        for call in calls:
            headers = dict(header.split(": ") for header in call.headers)
            headers |= {"Expect": "100-continue"} if call.framing == "expect" else {}
            body = iter([call.body]) if call.framing == "chunked" else call.body
            try:
                response = session.request(
                    call.method, origin + call.target, data=body, headers=headers, timeout=PATIENCE
                )
                heads = [python_head(step.raw, step.raw.headers) for step in (*response.history, response)]
                save(folder, call, [line for head in heads for line in head], response.content)
            except requests.RequestException as error:
                save(folder, call, [f"error {type(error).__name__}"])
