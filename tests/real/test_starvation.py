"""One hung dependency takes down a threaded server's healthy route, and the metrics show it at the time."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import HELLO
from support import curl

THREADS = 3


def test_a_hung_dependency_starves_gunicorn(proxy, spawn, nginx):
    tarpit = proxy(nginx.http)
    options = ["--bind", "127.0.0.1:0", "--threads", THREADS, "--graceful-timeout", 1, "--chdir", Path(__file__).parent]
    gunicorn = spawn("gunicorn", *options, "shop:application", env={"DEPENDENCY": tarpit.url()})
    shop = gunicorn.wait_log(r"Listening at: (\S+) ")[1]
    assert curl(f"{shop}/order").body == HELLO
    tarpit.expect("requests_total", 1)

    tarpit.arm("hang: request")
    with ThreadPoolExecutor(THREADS) as pool:
        orders = [pool.submit(curl, f"{shop}/order") for _ in range(THREADS - 1)]
        tarpit.expect("in_flight", THREADS - 1)
        assert curl(f"{shop}/health").body == b"healthy"

        orders.append(pool.submit(curl, f"{shop}/order"))
        tarpit.expect("faults_active", THREADS, fault="hang")
        outer_start = time.monotonic()
        before = tarpit.metric("blocked_seconds_total", cause="injected")
        inner_start = time.monotonic()
        assert curl(f"{shop}/health", max_time=1).exit == 28
        inner = time.monotonic() - inner_start
        blocked = tarpit.metric("blocked_seconds_total", cause="injected") - before
        outer = time.monotonic() - outer_start

        # The rate is the number of stuck threads. Timing both sides of each scrape keeps noise out of this.
        assert 0.95 * THREADS * inner <= blocked <= 1.05 * THREADS * outer
        assert tarpit.metric("in_flight") == THREADS
        assert tarpit.metric("oldest_in_flight_seconds") >= 0.95 * inner
        assert tarpit.metric("request_duration_seconds_count") == 1

        tarpit.lift()
        assert [order.result().body for order in orders] == [HELLO] * THREADS

    assert curl(f"{shop}/health").body == b"healthy"
    tarpit.expect("requests_total", THREADS + 1, outcome="forwarded")
    tarpit.expect("in_flight", 0)
    assert tarpit.metric("in_flight_peak") == THREADS
