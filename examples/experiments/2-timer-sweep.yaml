# A long-tailed dependency that also loses 3% of calls. Too lax a timer lets the lost calls starve the pool, and too
# tight a one aborts calls that were about to succeed.
name: Which timer?
seed: 2
sweep:
  t: [20ms, 50ms, 150ms, 400ms, 1s, 10s]
services:
  shop:
    workers: 20
    queue: 20
    routes:
      /search: [{ call: index/query }]
  index:
    routes:
      /query: [{ work: { p50: 25ms, p99: 200ms } }]
    rules: [{ name: lost, chance: 3%, hang: request }]
    guards:
      - timeout: ${t}
load:
  search: { to: shop/search, rate: 300/s, timeout: 1500ms }
phases:
  - { name: warm-up, for: 4s }
  - { name: settled, for: 6s }
expect:
  - { variant: t=20ms, phase: settled, success: "< 55%" }
  - { variant: t=20ms, proxy: index, wrongly_aborted: "> 300" }
  - { variant: t=400ms, phase: settled, success: "> 75%" }
  - { variant: t=400ms, proxy: index, wrongly_aborted: "< 100" }
  - { variant: t=10s, phase: settled, success: "< 50%" }
  - { variant: t=10s, service: shop, busy_peak: 20 }
