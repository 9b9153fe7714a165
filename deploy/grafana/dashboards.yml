apiVersion: 1
providers:
  - name: Cypris
    type: file
    options: {path: /etc/grafana/dashboards}
