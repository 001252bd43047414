# A service calls one of its own routes. Once every worker is waiting for such a call, none is left to answer it.
name: A service that calls itself
seed: 4
services:
  catalog:
    workers: 10
    routes:
      /page: [{ work: 20ms }, { call: catalog/fragment }]
      /fragment: [{ work: 5ms }]
load:
  pages: { to: catalog/page, users: 20, timeout: 1s }
phases:
  - { name: busy, for: 4s }
variants:
  blocking: {}
  freeing:
    services:
      catalog:
        routes:
          /page: [{ work: 20ms }, { async: catalog/fragment }]
expect:
  - { variant: blocking, success: "< 5%" }
  - { variant: blocking, service: catalog, busy_peak: 10, queue_peak: ">= 20" }
  - { variant: freeing, success: ">= 95%", goodput: "> 100/s" }
