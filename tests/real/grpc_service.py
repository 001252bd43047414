"""A gRPC service whose messages are plain bytes, so that no code has to be generated."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc


class Service:
    """test.Echo, on loopback. Leaving the `with` block stops it."""

    def __init__(self, identity=None):
        self.deadlines = queue.Queue()
        self.cancelled = threading.Event()
        methods = {
            "Unary": grpc.unary_unary_rpc_method_handler(self.unary),
            "Fail": grpc.unary_unary_rpc_method_handler(self.fail),
            "Wait": grpc.unary_unary_rpc_method_handler(self.wait),
            "Split": grpc.unary_stream_rpc_method_handler(lambda request, _: iter(request.split())),
            "Join": grpc.stream_unary_rpc_method_handler(lambda requests, _: b" ".join(requests)),
            "Chat": grpc.stream_stream_rpc_method_handler(lambda requests, _: map(bytes.upper, requests)),
        }
        handlers = [grpc.method_handlers_generic_handler(name, methods) for name in ("test.Echo", "test.Other")]
        self.server = grpc.server(ThreadPoolExecutor(8), handlers, options=[("grpc.so_reuseport", 0)])
        if identity:
            credentials = grpc.ssl_server_credentials([(identity.key.read_bytes(), identity.cert.read_bytes())])
            self.upstream = f"https://127.0.0.1:{self.server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.upstream = f"h2c://127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        self.server.stop(None).wait()

    def unary(self, request, context):
        sent = [(key, value) for key, value in context.invocation_metadata() if key.startswith("x-")]
        context.send_initial_metadata(sent)
        context.set_trailing_metadata([("x-trailer", "end"), ("x-trailer-bin", b"\x00\xff")])
        return request

    def fail(self, _, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing: 100% gone")

    def wait(self, _, context):
        context.add_callback(self.cancelled.set)
        self.deadlines.put(context.time_remaining())
        self.cancelled.wait(60)
        return b""


def channel(proxy, ca=None, options=()):
    options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0), *options]
    if ca:
        return grpc.secure_channel(proxy.address, grpc.ssl_channel_credentials(ca.read_bytes()), options)
    return grpc.insecure_channel(proxy.address, options)
