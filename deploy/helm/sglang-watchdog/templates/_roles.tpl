{{/* The values of each role that this release has, by its name. Read it with fromYaml. */}}
{{- define "roles" -}}
{{- $roles := dict }}
{{- $engine := .Values.engine }}
{{- if hasKey .Values "prefill" }}
  {{- range $role := list "prefill" "decode" }}
    {{- $own := get $.Values $role }}
    {{- $added := dict "args" (concat $engine.args ($own.args | default list)) "env" (concat $engine.env ($own.env | default list)) }}
    {{- $_ := set $roles $role (mergeOverwrite (deepCopy $engine) (deepCopy $own) $added) }}
  {{- end }}
{{- else }}
  {{- $_ := set $roles "engine" (deepCopy $engine) }}
{{- end }}
{{- if .Values.router.enabled }}
  {{- $image := .Values.router.image | default $engine.image }}
  {{- $_ := set $roles "router" (mergeOverwrite (deepCopy .Values.router) (dict "image" $image "hosts" 1)) }}
{{- end }}
{{- range $role, $own := $roles }}
  {{- /* A LeaderWorkerSet makes a Service of its own name, so it cannot have the release's. */}}
  {{- $plain := and (eq $role "engine") (eq (int $own.hosts) 1) }}
  {{- $_ := set $own "name" (ternary $.Release.Name (printf "%s-%s" $.Release.Name $role) $plain) }}
  {{- $_ := set $own "role" $role }}
{{- end }}
{{- toYaml $roles }}
{{- end }}

{{- define "labels" -}}
app.kubernetes.io/name: sglang
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tokenSecret" -}}
{{ .Values.watchdog.tokenSecret | default (printf "%s-watchdog-token" .Release.Name) }}
{{- end }}
