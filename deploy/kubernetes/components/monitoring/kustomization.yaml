# Scraping and alerts for the Prometheus Operator, and the dashboards for Grafana's sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
  - prometheusrule.yaml
  - ../../../../dashboards
