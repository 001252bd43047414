# The queries on one table are slow, as after a lost index. Do they take every connection of the pool?
proxies:
  slow-query:
    listen: 5436
    upstream: postgres://localhost:5432
    tls: auto
    rules:
      - { name: slow-query, match: { sql: "select * from orders*" }, delay: 2s }
