{{- $roles := include "roles" . | fromYaml }}
{{- $front := $roles.router | default $roles.engine -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ $front.role }}
    sglang-watchdog/node: head
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
  # Clients must reach a sole relay while it is not ready, since it holds their requests. With
  # several, this would send them to pods that are loading or ending.
  publishNotReadyAddresses: {{ le (int $front.replicas) 1 }}
