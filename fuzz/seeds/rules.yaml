rules:
  - &first { name: a, delay: { p50: 80ms, p99: 900ms }, chance: 10%, ramp: 2s, start: 1s, for: 5s, repeat: 1m }
  - { <<: *first, name: b, match: { path: [/a/**, "/*/b", { regex: "^/v[12]" }], method: [GET], host: "*.a" } }
  - { hang: { at: response, bytes: 4KiB, scope: connection }, match: { status: [404, 5xx, 420-429] }, every: 3 }
  - { reset: { after: 1s, code: CANCEL }, match: { headers: { a: "b*" }, query: { q: "1" }, not: { client: 10.0.0.0/8 } } }
  - { respond: { status: 503, headers: { a: [b, c] }, body: "$${x}", grpc_status: ABORTED }, first: 2, max_active: 1 }
  - { throttle: { rate: 10Mbit/s, shared: true }, from: 2030-01-31T14:00:00Z, until: 2031-01-01T00:00:00+01:00 }
  - { drip: { size: 1B, gap: 1s, messages: 2 }, match: { grpc: a.B/C } }
  - { corrupt: { what: body, share: 1% } }
  - { outage: refuse }
  - { starve: { workers: 8, queue: 10, hold: 1s } }
guards:
  - { timeout: { after: 1s, idle: 10ms, then: reset } }
  - { retry: { attempts: 3, on: [error, 5xx, UNAVAILABLE], methods: POST } }
  - { breaker: { failure_rate: 50%, window: 1s } }
  - { bulkhead: 3 }
  - { spool: { dir: a, reply_to: "http://a:1/b?c", max_body: 1MB, give_up_after: forever } }
