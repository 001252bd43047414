# An eight-minute experiment, with its dashboards at http://127.0.0.1:3000.
services:
  tarpit:
    build: ..
    command: [experiment, /experiment.yaml, --metrics, "0.0.0.0:9474"]
    volumes: ["./experiment.yaml:/experiment.yaml:ro"]
  prometheus:
    image: prom/prometheus:v2.42.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.0.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./provisioning:/etc/grafana/provisioning:ro
      - ./grafana:/etc/grafana/tarpit:ro
    ports: ["127.0.0.1:3000:3000"]
