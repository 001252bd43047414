"""Prints what a program sees of its sockets, as JSON. It must be the same with and without tarpit."""

import ctypes
import errno
import json
import os
import select
import signal
import socket
import struct
import threading
import time

LIBC = ctypes.CDLL(None, use_errno=True)


def server(host="127.0.0.1", **options):
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, **options)


def closed_port():
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held


def full_queue():
    listener = server(backlog=0)
    return listener, socket.create_connection(listener.getsockname())


def outcome(action):
    try:
        return action()
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)


def raw_connect(client, address):
    """Unlike Python's own, it does not hide EINTR."""
    packed = struct.pack("=H2s4s8x", socket.AF_INET, address[1].to_bytes(2, "big"), socket.inet_aton(address[0]))
    return errno.errorcode[ctypes.get_errno()] if LIBC.connect(client.fileno(), bytearray_of(packed), 16) else "ok"


def bytearray_of(packed):
    return ctypes.create_string_buffer(packed, len(packed))


def round_trip(listener, client):
    accepted, _ = listener.accept()
    client.sendall(b"hello")
    accepted.sendall(accepted.recv(5).upper())
    return client.recv(5).decode()


def calls_itself_and_knows_its_peer():
    seen = []
    for listen, call in [("127.0.0.1",) * 2, ("::1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1"), ("127.0.0.1", "0.0.0.0")]:
        listener = server(listen)
        port = listener.getsockname()[1]
        client = socket.create_connection((call, port))
        host, peer_port, *_ = client.getpeername()
        seen.append([round_trip(listener, client), host, peer_port == port, client.getsockname()[0]])
    return seen


def non_blocking_connect_keeps_options_and_epoll():
    listener, client, poller = server(), socket.socket(), select.epoll()
    client.setblocking(False)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    poller.register(client, select.EPOLLOUT)
    results = [raw_connect(client, listener.getsockname()), poller.poll(5)[0][1]]
    results += [raw_connect(client, listener.getsockname()) for _ in range(2)]
    listener.accept()
    listener.settimeout(0.2)
    return [*results, client.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), outcome(listener.accept)]


def blocking_socket_stays_blocking():
    listener = server()
    client = socket.socket()
    client.connect(listener.getsockname())
    return os.get_blocking(client.fileno())


def refused():
    port = closed_port()
    return [outcome(lambda wait=wait: socket.create_connection(port.getsockname(), wait)) for wait in (None, 5)]


def waits_for_a_port():
    port, refusals = closed_port(), 0
    while socket.socket().connect_ex(port.getsockname()) == errno.ECONNREFUSED:
        refusals += 1
        if refusals == 20:
            port.listen()
    return refusals


def connect_times_out_and_leaves_no_connection():
    listener, _first = full_queue()
    result = outcome(lambda: socket.create_connection(listener.getsockname(), 0.2))
    time.sleep(0.7)
    listener.accept()
    listener.settimeout(1.5)
    return [result, outcome(listener.accept)]


def connect_gets_through_once_there_is_room():
    listener, _first = full_queue()
    threading.Timer(0.3, listener.accept).start()
    began = time.monotonic()
    client = socket.create_connection(listener.getsockname())
    return [time.monotonic() - began > 0.3, round_trip(listener, client)]


def signal_interrupts_a_waiting_connect():
    listener, _first = full_queue()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    return raw_connect(socket.socket(), listener.getsockname())


def restarting_signals_cause_no_extra_connection():
    listener = server(backlog=1000)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    answers = {round_trip(listener, socket.create_connection(listener.getsockname())) for _ in range(200)}
    signal.setitimer(signal.ITIMER_REAL, 0)
    listener.settimeout(0.2)
    return [*answers, outcome(listener.accept)]


def server_speaks_first_and_half_close_passes():
    listener = server()
    client = socket.create_connection(listener.getsockname())
    accepted, _ = listener.accept()
    accepted.sendall(b"220 ready\r\n")
    greeting = client.recv(99)
    client.shutdown(socket.SHUT_WR)
    end = accepted.recv(1)
    accepted.sendall(b"bye")
    return [greeting.decode(), end.decode(), client.recv(99).decode()]


def idle_connection_sees_a_close_and_a_reset():
    listener, seen = server(), []
    for linger in (0, 1):
        client = socket.create_connection(listener.getsockname())
        accepted, _ = listener.accept()
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
        time.sleep(0.1)
        accepted.close()
        seen.append(outcome(lambda client=client: client.recv(1).decode()))
    return seen


def bytes_that_begin_like_http_pass_unchanged():
    listener, seen = server(), []
    for message in (b"GET key\r\n", b"GET", b"POST /not http"):
        client = socket.create_connection(listener.getsockname())
        client.sendall(message)
        seen.append(listener.accept()[0].recv(99).decode())
    return seen


def udp_and_unix_sockets_are_left_alone():
    receiver, sender = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    receiver.bind(("127.0.0.1", 0))
    sender.connect(receiver.getsockname())
    sender.send(b"x")
    unix = socket.socket(socket.AF_UNIX)
    return [receiver.recvfrom(1)[1] == sender.getsockname(), outcome(lambda: unix.connect("/nonexistent"))]


def bad_arguments_get_the_usual_errors():
    client = socket.socket()
    calls = [(client.fileno(), None, 16), (9999, bytearray_of(b"\2\0\0\1\x7f\0\0\1" + bytes(8)), 16)]
    return [LIBC.connect(*arguments) and errno.errorcode[ctypes.get_errno()] for arguments in calls]


def daemon_connects():
    listener = server()
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            time.sleep(0.1)
            socket.create_connection(listener.getsockname()).sendall(b"daemon")
        os._exit(0)
    return listener.accept()[0].recv(6).decode()


CHECKS = list(globals())[list(globals()).index("calls_itself_and_knows_its_peer") :]
print(json.dumps({name: globals()[name]() for name in CHECKS}))
