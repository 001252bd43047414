# What `tarpit demo` runs: the last service of a chain hangs, and a healthy route two hops away collapses.
name: A hung dependency, with and without a timer
seed: 7
services:
  shop:
    workers: 60
    routes:
      /checkout: [{ work: 5ms }, { call: orders/place }]
      /browse: [{ work: 5ms }]
  orders:
    workers: 30
    routes:
      /place: [{ work: 5ms }, { call: payments/charge }]
  payments:
    routes:
      /charge: [{ work: 20ms }]
load:
  checkout: { to: shop/checkout, rate: 50/s, timeout: 1s }
  browse: { to: shop/browse, rate: 100/s, timeout: 1s }
phases:
  - { name: steady, for: 3s }
  - name: outage
    for: 8s
    rules: { payments: [{ name: stuck, hang: request }] }
  - { name: recovery, for: 3s }
variants:
  no timer: {}
  200ms timer: { guards: { payments: [{ timeout: 200ms }] } }
expect:
  - { variant: no timer, phase: outage, load: browse, success: "< 50%" }
  - { variant: no timer, phase: outage, service: shop, busy_peak: 60 }
  - { variant: 200ms timer, phase: outage, load: browse, success: ">= 99%" }
