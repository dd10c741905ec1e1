{{- $labels := merge (include "labels" . | fromYaml) (.Values.monitoring.labels | default dict) }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-watchdog
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: 15s
      {{- with .Values.watchdog.tls }}
      {{- if .secret }}
      scheme: https
      tlsConfig:
        serverName: {{ quote .serverName }}
        {{- if .caKey }}
        ca:
          secret: {name: {{ quote .secret }}, key: {{ quote .caKey }}}
        {{- end }}
      {{- end }}
      {{- end }}
      relabelings:
        # The alerting rules select the watchdogs by this job name.
        - {action: replace, targetLabel: job, replacement: sglang-watchdog}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-watchdog
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/rules.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-watchdog-{{ base $path | trimSuffix ".json" }}-dashboard
  labels:
    {{- include "labels" $ | nindent 4 }}
    grafana_dashboard: "1"
data:
  sglang-watchdog-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
