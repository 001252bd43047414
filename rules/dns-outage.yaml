# After 10 seconds, look-ups get no answer for a minute. Most clients' timeouts begin only after the look-up.
# With `tarpit run dns-outage.yaml --intercept all -- COMMAND`, the command's own look-ups meet this rule.
proxies:
  dns-outage:
    listen: 5300
    upstream: dns://localhost:53
    rules:
      - { name: no-answer, hang: request, start: 10s, for: 1m }
