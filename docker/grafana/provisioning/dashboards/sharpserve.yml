apiVersion: 1
providers:
  - name: sharpserve
    type: file
    options:
      path: /etc/grafana/dashboards
