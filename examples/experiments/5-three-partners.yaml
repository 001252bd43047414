# Each order needs three partners that take 200 ms each. 60 orders/s need 36 workers in sequence and 12 in parallel,
# and the broker has 10. Asynchronous calls need almost none, at the price of a message for each reply.
name: Three slow partners
seed: 5
services:
  broker:
    workers: 10
    routes:
      /order: [{ call: credit/check }, { call: stock/check }, { call: shipping/check }]
  credit: &partner
    routes:
      /check: [{ work: 200ms }]
  stock: *partner
  shipping: *partner
load:
  orders: { to: broker/order, rate: 60/s }
phases:
  - { name: rush, for: 4s }
variants:
  sequence: {}
  parallel:
    services:
      broker: { routes: { /order: [{ parallel: [credit/check, stock/check, shipping/check] }] } }
  async:
    services:
      broker: { routes: { /order: [{ async: [credit/check, stock/check, shipping/check] }] } }
expect:
  - { success: 100% }
  - { variant: sequence, p50: "> 2s" }
  - { variant: sequence, service: broker, queue_peak: "> 70" }
  - { variant: parallel, p50: ["> 300ms", "< 1500ms"] }
  - { variant: parallel, service: broker, queue_peak: ["> 10", "< 70"], messages: "<= 240" }
  - { variant: async, p50: "< 300ms" }
  - { variant: async, service: broker, messages: "> 400" }
