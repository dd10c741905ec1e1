# The pods carry no checksum of this, since every edit would then load the model again.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-watchdog-settings
  labels: {{- include "labels" . | nindent 4 }}
data:
  {{- range $role, $own := include "roles" . | fromYaml }}
  {{- $settings := include "settings" (dict "root" $ "own" $own) | fromYaml }}
  {{ $role }}.yaml: |
    {{- mergeOverwrite $settings (deepCopy $.Values.watchdog.settings) $own.settings | toYaml | nindent 4 }}
  {{- end }}

{{- define "settings" }}
paging:
  # For links in pages. A pod's name leads nowhere; this works after `kubectl port-forward POD 30081`.
  status_url: {{ ternary "http" "https" (empty .root.Values.watchdog.tls.secret) }}://127.0.0.1:30081
{{- if ne .own.role "engine" }}
role: {{ .own.role }}
{{- end }}
{{- if or (eq .own.role "router") (not .root.Values.router.enabled) }}
relay: {continue_streams: true}
{{- else }}
# The router's watchdog holds the requests, and the router can try another engine.
relay: {hold_requests: false}
{{- end }}
{{- if has .own.role (list "prefill" "decode") }}
recovery: {groups: [[prefill, decode]]}
{{- end }}
{{- if and (not .root.Values.router.enabled) (gt (int .own.replicas) 1) }}
# The requests of a pod whose engine is out move through the Service to those that are ready.
fallback: http://{{ .root.Release.Name }}:{{ .root.Values.service.port }}
{{- end }}
{{- end }}
