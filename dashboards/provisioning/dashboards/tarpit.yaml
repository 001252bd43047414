apiVersion: 1
providers:
  - name: tarpit
    folder: tarpit
    type: file
    options:
      path: /etc/grafana/tarpit
