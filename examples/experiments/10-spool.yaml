# Each order needs a confirmation mail, and the mail service hangs. Called synchronously, it takes every worker of the
# shop. Behind a spool, the shop never waits for it, and the backlog drains once it is back.
name: A queue in place of a synchronous call
seed: 10
services:
  shop:
    workers: 20
    routes:
      /order: [{ work: 5ms }, { call: mail/send }]
      /browse: [{ work: 5ms }]
  mail:
    routes:
      /send: [{ work: 20ms }]
load:
  order: { to: shop/order, rate: 40/s, timeout: 1s }
  browse: { to: shop/browse, rate: 50/s, timeout: 1s }
phases:
  - { name: steady, for: 2s }
  - name: outage
    for: 6s
    rules: { mail: [{ name: stuck, hang: request }] }
  - { name: recovery, for: 4s }
variants:
  synchronous: {}
  spooled: { guards: { mail: [{ spool: { dir: spool } }] } }
expect:
  - { variant: synchronous, phase: outage, success: "< 50%" }
  - { variant: spooled, phase: outage, success: ">= 95%" }
  - { variant: spooled, phase: outage, guard: spool, backlog: "> 100" }
  - { variant: spooled, phase: recovery, guard: spool, backlog: "< 25", dead: 0 }
