"""The service of 9-real-service.yaml: /checkout calls the inventory, and /browse calls nothing."""

import os
import threading
from urllib.request import ProxyHandler, build_opener
from wsgiref.types import StartResponse, WSGIEnvironment

direct = build_opener(ProxyHandler({}))
waiting: set[int] = set()


def checkout() -> str:
    waiting.add(threading.get_ident())
    try:
        with direct.open(os.environ["INVENTORY_URL"], timeout=float(os.environ["INVENTORY_TIMEOUT"])) as reply:
            reply.read()
    except TimeoutError:
        return "504 Gateway Timeout"
    except OSError:
        return "502 Bad Gateway"
    finally:
        waiting.discard(threading.get_ident())
    return "200 OK"


def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    path = environ["PATH_INFO"]
    body = f"shop_threads_waiting {len(waiting)}\n".encode() if path == "/metrics" else b""
    start_response(checkout() if path == "/checkout" else "200 OK", [("Content-Length", str(len(body)))])
    return [body]
