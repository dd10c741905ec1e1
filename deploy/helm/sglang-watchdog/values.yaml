# docs/kubernetes.md explains the chart, and examples/ has values to start from.

model:
  # Required. A Hugging Face name, or a folder such as /models/NAME.
  path: ""
  # Any volume source, such as `persistentVolumeClaim: {claimName: models}`. It is /models, read-only.
  volume: {}
  # The same for /root/.cache, where downloads and compiled kernels go. By default it ends with the pod.
  cache: {}

watchdog:
  # Required. Where you pushed the image of deploy/docker/Dockerfile.
  image: ""
  # Any setting of docs/configuration.md, for every pod.
  settings: {}
  # For every pod too: settings that are secret, and OTEL_* variables.
  env: []
  envFrom: []
  # A Secret of yours with the key `token`. By default the chart makes one, and keeps it in upgrades.
  tokenSecret: ""
  tls:
    # A Secret of the type kubernetes.io/tls, for the admin port and the ports between hosts.
    secret: ""
    # A name in its certificate. It is checked in place of each pod's address.
    serverName: ""
    # The Secret's key that holds the authority, or "" if it has none.
    caKey: ca.crt
  # Each pod's incidents, captures and restart history.
  state:
    persistent: true
    size: 2Gi
    storageClassName: ""

engine:
  image: lmsysorg/sglang:v0.5.23
  command: [python3, -m, sglang.launch_server]
  # The chart adds the model, the addresses, the mode of a pair and the flags for metrics.
  args: []
  replicas: 1
  # The pods of one replica. More than one makes a LeaderWorkerSet.
  hosts: 1
  # For each pod. A count of 0 asks for none.
  gpus: {resource: nvidia.com/gpu, count: 8}
  # With RDMA the container may also lock memory.
  rdma: {resource: rdma/hca, count: 0}
  resources: {}
  # The watchdog needs this capability to read the ranks' stacks.
  securityContext:
    capabilities:
      add: [SYS_PTRACE]
  env: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  # Further fields of the pod's spec, such as nodeSelector, tolerations or hostNetwork.
  pod: {}
  # Watchdog settings for these pods only.
  settings: {}

# Give both of these, and enable the router, for a pair. Each takes the keys of `engine` and
# overrides them, except that its args and env are added to the engine's.
# prefill: {replicas: 1}
# decode: {replicas: 1}

router:
  enabled: false
  # By default the engine's image.
  image: ""
  command: [python3, -m, sglang_router.launch_router]
  # The chart adds the addresses, service discovery and quick health checks.
  args: []
  replicas: 1
  resources:
    # No CPU limit: throttling would delay every token.
    requests: {cpu: "2", memory: 1Gi}
  securityContext: {}
  env: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  pod: {}
  settings: {}

service:
  type: ClusterIP
  port: 80
  annotations: {}

disruptionBudget:
  enabled: true
  # Pods of each role. With 1 a drain evicts even a sole engine. With 0 it waits until you delete the pod.
  maxUnavailable: 1

monitoring:
  # These two need the Prometheus Operator. Enable rules and dashboards in only one release.
  podMonitor: true
  rules: true
  # ConfigMaps for Grafana's sidecar.
  dashboards: true
  # kube-prometheus-stack silently ignores monitors and rules unless this is the name of its release.
  labels:
    release: kube-prometheus-stack
