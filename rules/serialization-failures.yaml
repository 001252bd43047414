# One write in five fails as it would against a concurrent transaction, and its real transaction is aborted.
# Does the caller repeat the whole transaction, or only the statement?
proxies:
  serialization-failures:
    listen: 5435
    upstream: postgres://localhost:5432
    tls: auto
    rules:
      - name: serialization-failure
        match: { sql: [insert *, update *, delete *] }
        respond: { error: serialization_failure }
        chance: 20%
