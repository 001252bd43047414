# After 30 seconds the database moves. New connections work, but those that were open get no answer any more.
# Does the pool find out, and how soon?
proxies:
  failover:
    listen: 5437
    upstream: postgres://localhost:5432
    rules:
      - { name: old-primary, match: { connection: old }, hang: request, start: 30s }
