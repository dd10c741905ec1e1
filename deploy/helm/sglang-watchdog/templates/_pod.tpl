{{/* A pod's template. It takes `root`, one of the roles as `own`, and `node`: head or worker. */}}
{{- define "pod" -}}
{{- $root := .root }}
{{- $own := .own }}
{{- $watchdog := $root.Values.watchdog }}
{{- $model := $root.Values.model }}
{{- $isRouter := eq $own.role "router" -}}
metadata:
  labels:
    {{- include "labels" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $own.role }}
    sglang-watchdog/node: {{ .node }}
    {{- with $own.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    kubectl.kubernetes.io/default-container: sglang
    {{- if eq $own.role "prefill" }}
    sglang.ai/bootstrap-port: "8998"
    {{- end }}
    {{- with $own.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- /* A Service named sglang would set SGLANG_PORT, which SGLang reads as a setting of its own. */}}
  {{- $spec := dict "enableServiceLinks" false "automountServiceAccountToken" $isRouter "terminationGracePeriodSeconds" 90 }}
  {{- if $isRouter }}{{ $_ := set $spec "serviceAccountName" $own.name }}{{ end }}
  {{- if $own.pod.hostNetwork }}{{ $_ := set $spec "dnsPolicy" "ClusterFirstWithHostNet" }}{{ end }}
  {{- mergeOverwrite $spec $own.pod | toYaml | nindent 2 }}
  initContainers:
    - name: watchdog
      image: {{ $watchdog.image | quote }}
      command: [cp, -R, /opt/sglang-watchdog/., /mnt]
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {memory: 512Mi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile: {type: RuntimeDefault}
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: watchdog, mountPath: /mnt}
  containers:
    - name: sglang
      image: {{ $own.image | quote }}
      command:
        {{- concat (list "/opt/sglang-watchdog/bin/sglang-watchdog" "run" "--take-port" "--") $own.command | toYaml | nindent 8 }}
      args:
        - --host=0.0.0.0
        - --port=30000
        {{- include (ternary "routerArgs" "engineArgs" $isRouter) . | trim | nindent 8 }}
        {{- with $own.args }}{{ toYaml . | nindent 8 }}{{ end }}
      env:
        {{- include "env" . | nindent 8 }}
        {{- with concat $watchdog.env ($own.env | default list) }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $watchdog.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - {name: http, containerPort: 30000}
        - {name: admin, containerPort: 30081}
      {{- include "probes" . | trim | nindent 6 }}
      lifecycle:
        preStop:
          # Time for the cluster and the router to stop sending new requests.
          sleep: {seconds: 5}
      {{- include "resources" $own | trim | nindent 6 }}
      volumeMounts:
        - {name: watchdog, mountPath: /opt/sglang-watchdog, readOnly: true}
        - {name: settings, mountPath: /etc/sglang-watchdog, readOnly: true}
        - {name: state, mountPath: /var/lib/sglang-watchdog}
        {{- if $watchdog.tls.secret }}
        - {name: tls, mountPath: /etc/sglang-watchdog-tls, readOnly: true}
        {{- end }}
        {{- if $model.volume }}
        - {name: model, mountPath: /models, readOnly: true}
        {{- end }}
        {{- if not $isRouter }}
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: cache, mountPath: /root/.cache}
        {{- end }}
        {{- with $own.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - {name: watchdog, emptyDir: {}}
    - {name: settings, configMap: {name: {{ $root.Release.Name }}-watchdog-settings}}
    {{- if not $watchdog.state.persistent }}
    - {name: state, emptyDir: {}}
    {{- end }}
    {{- with $watchdog.tls.secret }}
    - {name: tls, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- with $model.volume }}
    - name: model {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- if not $isRouter }}
    - {name: shared-memory, emptyDir: {medium: Memory}}
    - name: cache {{- $model.cache | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    {{- end }}
    {{- with $own.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "engineArgs" }}
- {{ printf "--model-path=%s" .root.Values.model.path | quote }}
- --enable-metrics
- --enable-cache-report
{{- if ne .own.role "engine" }}
- --disaggregation-mode={{ .own.role }}
- --disaggregation-bootstrap-port=8998
{{- end }}
{{- if gt (int .own.hosts) 1 }}
- --nnodes=$(LWS_GROUP_SIZE)
- --node-rank=$(LWS_WORKER_INDEX)
- --dist-init-addr=$(LWS_LEADER_ADDRESS):5000
{{- end }}
{{- end }}

{{- define "routerArgs" }}
- --service-discovery
- --service-discovery-namespace={{ .root.Release.Namespace }}
- --service-discovery-port=30000
{{- $selectors := dict "selector" "engine" }}
{{- if hasKey .root.Values "prefill" }}
{{- $selectors = dict "prefill-selector" "prefill" "decode-selector" "decode" }}
- --pd-disaggregation
{{- end }}
{{- range $flag, $role := $selectors }}
- --{{ $flag }}
- app.kubernetes.io/name=sglang
- app.kubernetes.io/instance={{ $.root.Release.Name }}
- app.kubernetes.io/component={{ $role }}
- sglang-watchdog/node=head
{{- end }}
# At its defaults the router takes up to two minutes to use a restarted engine again.
- --health-check-endpoint=/watchdog/ready
- --health-check-interval-secs=2
- --health-failure-threshold=1
- --health-success-threshold=1
- --cb-timeout-duration-secs=2
{{- end }}

{{- define "env" -}}
- name: SGLANG_WATCHDOG_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: SGLANG_WATCHDOG_ADMIN_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "tokenSecret" .root | quote }}, key: token}
- {name: SGLANG_WATCHDOG_ADMIN, value: "0.0.0.0:30081"}
- {name: SGLANG_WATCHDOG_CONFIG, value: /etc/sglang-watchdog/{{ .own.role }}.yaml}
- {name: SGLANG_WATCHDOG_STATE_DIR, value: /var/lib/sglang-watchdog}
{{- with .root.Values.watchdog.tls }}
{{- if .secret }}
- {name: SGLANG_WATCHDOG_TLS__CERT, value: /etc/sglang-watchdog-tls/tls.crt}
- {name: SGLANG_WATCHDOG_TLS__KEY, value: /etc/sglang-watchdog-tls/tls.key}
- {name: SGLANG_WATCHDOG_TLS__SERVER_NAME, value: {{ quote .serverName }}}
{{- with .caKey }}
- {name: SGLANG_WATCHDOG_TLS__CA, value: /etc/sglang-watchdog-tls/{{ . }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "probes" }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .root.Values.watchdog.tls.secret) }}
# Only a dead watchdog fails this. It restarts the engine itself, and keeps the requests meanwhile.
livenessProbe:
  httpGet: {path: /livez, port: admin, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- if and .root.Values.router.enabled (ne .own.role "router") (eq .node "head") }}
# The router adds a pod once it is ready, and never drops one that is deleted while it is not. So
# the pod stays ready after its first load, and the router's own health check steers the traffic.
startupProbe:
  httpGet: {path: /watchdog/ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 1000000
{{- else }}
startupProbe:
  httpGet: {path: /livez, port: admin, scheme: {{ $scheme }}}
  periodSeconds: 2
  failureThreshold: 60
readinessProbe:
  {{- if eq .own.role "router" }}
  # This passes while requests are held. /readyz would take all routers out of the Service at once.
  httpGet: {path: /health, port: http}
  {{- else }}
  httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
  {{- end }}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 2
{{- end }}
{{- end }}

{{- define "resources" }}
{{- $resources := deepCopy (.resources | default dict) }}
{{- $context := deepCopy (.securityContext | default dict) }}
{{- range $device := compact (list .gpus .rdma) }}
  {{- if $device.count }}
    {{- $_ := merge $resources (dict "limits" (dict $device.resource $device.count)) }}
  {{- end }}
{{- end }}
{{- if (.rdma).count }}
  {{- $added := append (dig "capabilities" "add" list $context) "IPC_LOCK" | uniq }}
  {{- $_ := mergeOverwrite $context (dict "capabilities" (dict "add" $added)) }}
{{- end }}
{{ dict "resources" $resources "securityContext" $context | toYaml }}
{{- end }}

{{- define "stateClaim" }}
{{- with .Values.watchdog.state }}
{{- if .persistent -}}
volumeClaimTemplates:
  - metadata: {name: state}
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: {{ quote .size }}}
      {{- with .storageClassName }}
      storageClassName: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
