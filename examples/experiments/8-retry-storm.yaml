# A database at 60% of its capacity stalls for a moment. Timed-out queries stay in its queue, retries quadruple its
# load, and from then on it only does work that nobody is waiting for, long after the stall has gone.
name: A retry storm
seed: 8
services:
  db:
    workers: 10
    routes:
      /query: [{ call: disk/read }]
  disk:
    routes:
      /read: [{ work: 40ms }]
load:
  queries: { to: db/query, rate: 150/s, timeout: 3s }
phases:
  - { name: steady, for: 2s }
  - name: stall
    for: 2s
    rules: { disk: [{ name: stall, hang: request }] }
  - { name: aftermath, for: 8s }
variants:
  retries:
    guards: { db: [{ retry: { attempts: 4, backoff: 10ms } }, { timeout: 300ms }] }
  a bulkhead:
    guards: { db: [{ bulkhead: 10 }, { retry: { attempts: 4, backoff: 10ms } }, { timeout: 300ms }] }
  a breaker:
    guards:
      db:
        - retry: { attempts: 4, backoff: 10ms }
        - breaker: { window: 500ms, open_for: 1s }
        - timeout: 300ms
expect:
  - { phase: steady, success: "> 60%" }
  - { variant: retries, phase: aftermath, success: "< 20%", recovered_in: "> 1m" }
  - { variant: retries, phase: aftermath, service: db, queue_peak: "> 1000" }
  - { variant: [a bulkhead, a breaker], phase: aftermath, success: "> 45%" }
