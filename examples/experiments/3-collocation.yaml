# The same two services under a slow network. Collocated, the call between them does not cross it.
name: A remote call against a local one
seed: 3
services:
  orders:
    workers: 20
    routes:
      /place: [{ work: 5ms }, { call: pricing/quote }]
  pricing:
    routes:
      /quote: [{ work: 10ms }]
load:
  orders: { to: orders/place, users: 20 }
phases:
  - { name: fast network, for: 2s }
  - name: slow network
    for: 4s
    rules: { pricing: [{ name: slow, delay: 150ms }] }
variants:
  remote: {}
  collocated:
    services:
      orders:
        routes:
          /place: [{ work: 5ms }, { local: pricing/quote }]
expect:
  - { variant: remote, phase: slow network, p50: "> 150ms", throughput: "< 150/s" }
  - { variant: collocated, phase: slow network, p50: "< 75ms", throughput: "> 300/s" }
