{{- range $role, $own := include "roles" . | fromYaml }}
{{- $head := include "pod" (dict "root" $ "own" $own "node" "head") }}
---
{{- if eq (int $own.hosts) 1 }}
# A StatefulSet, so that a watchdog's name and its state outlive the pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $own.name }}
  labels: {{- include "labels" $ | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  serviceName: {{ $own.name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template: {{- $head | nindent 4 }}
  {{- include "stateClaim" $ | nindent 2 }}
{{- else }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ $own.name }}
  labels: {{- include "labels" $ | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  # The head is ready only once its workers have joined, so they cannot wait for that.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ $own.hosts }}
    # The watchdogs restart every host's ranks. To replace the group would drop the held requests.
    restartPolicy: None
    leaderTemplate: {{- $head | nindent 6 }}
    workerTemplate: {{- include "pod" (dict "root" $ "own" $own "node" "worker") | nindent 6 }}
    {{- include "stateClaim" $ | nindent 4 }}
{{- end }}
{{- if $.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $own.name }}
  labels: {{- include "labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  # A pod that never gets ready must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
