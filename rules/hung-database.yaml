# The caller gets 10 seconds to fill its pool, and then queries hang for a minute, on open connections too.
# Does a client-side timer fire? The server's own statement timeout never will: it does not see the query.
proxies:
  hung-database:
    listen: 5433
    upstream: tcp://localhost:5432
    rules:
      - name: hung
        hang: request
        start: 10s
        for: 1m
