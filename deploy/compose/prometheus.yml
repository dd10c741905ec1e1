global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [rules.yml]
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
scrape_configs:
  - job_name: sglang-watchdog
    static_configs:
      - targets: ["watchdog:30081"]
