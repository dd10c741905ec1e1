{{- if .Values.router.enabled -}}
# The router finds its engines by watching pods. No other pod has a token for the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-router}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-router, namespace: {{ quote .Release.Namespace }}}
{{- end }}
