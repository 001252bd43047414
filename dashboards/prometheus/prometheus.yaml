global:
  # Keep the data source's timeInterval the same.
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tarpit
    static_configs:
      - targets: ["tarpit:9474"]
