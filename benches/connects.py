"""`connects.py PORT [full]` prints the median µs of a connect. With `full`, others wait for a full queue meanwhile."""

import socket
import statistics
import sys
import threading
import time
from contextlib import suppress

HOST = "127.0.0.1"
COUNT = 2_000


def time_connect(port: int) -> float:
    with socket.socket() as client:
        began = time.perf_counter_ns()
        client.connect((HOST, port))
        return (time.perf_counter_ns() - began) / 1e3


def keep_waiting(port: int) -> None:
    while True:
        with suppress(TimeoutError), socket.create_connection((HOST, port), 0.05):
            pass


def main() -> None:
    with socket.create_server((HOST, 0), backlog=0) as full:
        for _ in range(8 if "full" in sys.argv else 0):
            threading.Thread(target=keep_waiting, args=[full.getsockname()[1]], daemon=True).start()
        times = []
        for _ in range(COUNT):
            times.append(time_connect(int(sys.argv[1])))
            # The connection before is cleared away meanwhile, as it is between the connects of a real program.
            time.sleep(0.0005)
        print("median", statistics.median(times))


if __name__ == "__main__":
    main()
