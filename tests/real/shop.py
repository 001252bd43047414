"""A WSGI service with a common flaw: it calls its dependency with no timeout."""

import os
import urllib.request


def application(environ, start_response):
    body = b"healthy"
    if environ["PATH_INFO"] == "/order":
        with urllib.request.urlopen(os.environ["DEPENDENCY"]) as answer:
            body = answer.read()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
