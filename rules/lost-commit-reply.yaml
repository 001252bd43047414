# The first COMMIT succeeds, and the connection breaks before its reply. The caller cannot know that the work is done.
# Does it do the work again?
proxies:
  lost-commit-reply:
    listen: 5434
    upstream: postgres://localhost:5432
    tls: auto
    rules:
      - { name: lost-commit-reply, match: { sql: COMMIT }, close: response, first: 1 }
