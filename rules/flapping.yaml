# The dependency fails for 5 seconds out of every 15. Does the caller's breaker open, and close again?
proxies:
  flapping:
    listen: 8084
    upstream: localhost:8080
    rules:
      - name: down
        respond: 503
        for: 5s
        repeat: 15s
