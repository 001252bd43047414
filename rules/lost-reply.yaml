# The upstream does the work, and every second reply is lost. Does a retry do the work twice?
proxies:
  lost-reply:
    listen: 8085
    upstream: localhost:8080
    rules:
      - name: reply-lost
        match: { method: [POST, PUT, PATCH, DELETE] }
        every: 2
        reset: response
