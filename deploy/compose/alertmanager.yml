route:
  receiver: on-call
  # Replicas may share an engine's name. Without `instance`, their alerts would be one page.
  group_by: [alertname, instance, engine]
  group_wait: 5s
  group_interval: 1m
receivers:
  # Alerts only show in Alertmanager until you add a pagerduty_configs or slack_configs here.
  - name: on-call
