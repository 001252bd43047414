# Most calls are quick and a few are very slow. Does a timer cut the tail without aborting good calls?
proxies:
  tail-latency:
    listen: 8082
    upstream: localhost:8080
    rules:
      - name: long-tail
        delay: { p50: 20ms, p99: 1s }
