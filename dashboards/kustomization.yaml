apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: sglang-watchdog-dashboards
    files: [engine.json, fleet.json, quality.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
