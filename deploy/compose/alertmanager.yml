route:
  receiver: on-call
  group_by: [alertname, engine]
  group_wait: 5s
  group_interval: 1m
receivers:
  # Alerts only show in Alertmanager until you add a pagerduty_configs or slack_configs here.
  - name: on-call
