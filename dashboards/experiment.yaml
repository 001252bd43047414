name: A hung dependency starves a shop
services:
  shop:
    workers: 50
    routes:
      /checkout: [{ work: 5ms }, { call: inventory/stock }]
      /browse: [{ work: 5ms }]
  inventory:
    routes:
      /stock: [{ work: 20ms }]
load:
  checkout: { to: shop/checkout, rate: 20/s, timeout: 2s }
  browse: { to: shop/browse, rate: 20/s, timeout: 2s }
phases:
  - { name: steady, for: 1m }
  - { name: outage, for: 2m, rules: { inventory: [{ name: stuck, hang: request }] } }
  - { name: recovery, for: 1m }
variants:
  lax: { guards: { inventory: [{ timeout: 60s }] } }
  aggressive: { guards: { inventory: [{ timeout: 200ms }] } }
expect:
  - { variant: lax, phase: outage, load: browse, success: "< 50%" }
  - { variant: aggressive, phase: outage, load: browse, success: ">= 99%" }
