# One call in a hundred is never answered. Without a timer, each costs the caller a thread for good.
proxies:
  one-hang-in-a-hundred:
    listen: 8083
    upstream: localhost:8080
    rules:
      - name: stuck
        every: 100
        hang: request
