# A caller with one worker digests 8 MiB at 20 MiB/s. In one piece, that blocks its neighbours for 400 ms. In spaced
# chunks it takes longer, and they get their turns in between.
name: One huge reply against spaced chunks
seed: 7
services:
  reports:
    workers: 1
    routes:
      /export: [{ async: { to: warehouse/rows, handling: 20MiB/s } }]
      /status: [{ work: 1ms }]
  warehouse:
    routes:
      /rows: [{ reply: { size: 8MiB } }]
load:
  export: { to: reports/export, rate: 1/s }
  status: { to: reports/status, rate: 100/s }
phases:
  - { name: exporting, for: 6s }
variants:
  one reply: {}
  spaced chunks:
    services: { warehouse: { routes: { /rows: [{ reply: { size: 8MiB, chunks: 20, gap: 40ms } }] } } }
expect:
  - { success: 100% }
  - { variant: one reply, load: status, mean: "> 60ms", p99: "> 300ms" }
  - { variant: one reply, load: export, p50: "< 750ms" }
  - { variant: spaced chunks, load: status, mean: "< 50ms" }
  - { variant: spaced chunks, load: export, p50: "> 750ms" }
