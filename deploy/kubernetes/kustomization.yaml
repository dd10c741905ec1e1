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
images:
  - name: sglang-watchdog
    newName: sglang-watchdog # where you pushed the image
    newTag: 0.1.0
