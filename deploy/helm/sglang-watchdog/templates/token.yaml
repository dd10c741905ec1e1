{{- if not .Values.watchdog.tokenSecret }}
{{- $name := include "tokenSecret" . }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) $installed | quote }}
{{- end }}
