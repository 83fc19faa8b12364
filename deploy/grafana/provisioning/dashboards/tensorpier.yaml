apiVersion: 1
providers:
  - name: tensorpier
    type: file
    options:
      path: /etc/grafana/dashboards
