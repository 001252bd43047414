"""The service of 9-real-service.yaml: /checkout calls the inventory, and /browse calls nothing."""

import os
import threading
from urllib.request import ProxyHandler, build_opener
from wsgiref.simple_server import WSGIRequestHandler, make_server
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
    start_response(checkout() if environ["PATH_INFO"] == "/checkout" else "200 OK", [("Content-Length", "0")])
    return []


def metrics(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [f"shop_threads_waiting {len(waiting)}\n".encode()]


class Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


# On a thread of its own, because a starved pool could not report that it is starved.
exporter = make_server("127.0.0.1", int(os.environ["METRICS_PORT"]), metrics, handler_class=Quiet)
threading.Thread(target=exporter.serve_forever, daemon=True).start()
