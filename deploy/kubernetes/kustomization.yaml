# kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sglang
resources:
  - namespace.yaml
  - base
components:
  - components/monitoring # needs the Prometheus Operator
  # - components/delete-pod
  # - components/several-replicas # always, for more than one replica
  # For GPU readings, docs/deployment.md says which of these your cluster needs.
  # - components/nvidia-runtime
  # - components/host-pids
  # - components/gpu-claim
images:
  - name: sglang-watchdog
    newName: sglang-watchdog # where you pushed the image
    newTag: 0.2.0
