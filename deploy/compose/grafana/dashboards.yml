apiVersion: 1
providers:
  - name: sglang-watchdog
    type: file
    options: {path: /etc/dashboards}
