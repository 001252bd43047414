# A real gunicorn with four threads, whose own client timeout is swept through its environment. Needs `gunicorn`.
name: A real service's own timeout
seed: 9
sweep:
  timeout: [0.1, 0.5, 30]
services:
  inventory:
    listen: ${port.inventory}
    routes:
      /stock: [{ work: 10ms }]
processes:
  shop:
    command: [gunicorn, --threads, 4, --log-level, warning, --bind, "127.0.0.1:${port.shop}", "shop:app"]
    env:
      INVENTORY_URL: http://127.0.0.1:${port.inventory}/stock
      INVENTORY_TIMEOUT: ${timeout}
      METRICS_PORT: ${port.metrics}
    ready: http://127.0.0.1:${port.shop}/browse
watch:
  waiting: { url: "http://127.0.0.1:${port.metrics}/metrics", metric: shop_threads_waiting }
load:
  checkout: { to: "http://127.0.0.1:${port.shop}/checkout", rate: 20/s, timeout: 1s }
  browse: { to: "http://127.0.0.1:${port.shop}/browse", rate: 40/s, timeout: 1s }
phases:
  - { name: steady, for: 2s }
  - name: outage
    for: 6s
    rules: { inventory: [{ name: stuck, hang: request }] }
expect:
  - { phase: steady, success: "> 60%" }
  - { variant: timeout=0.1, phase: outage, load: browse, success: "> 90%" }
  - { variant: timeout=30, phase: outage, load: browse, success: "< 30%" }
  - { variant: timeout=30, phase: outage, watch: waiting, last: ">= 4" }
  - { variant: timeout=30, phase: outage, proxy: inventory, in_flight_peak: 4 }
