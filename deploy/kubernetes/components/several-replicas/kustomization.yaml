# More than one replica. The Service then avoids pods that are loading, restarting, drained or ending.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replicas:
  - {name: sglang, count: 2}
patches:
  - target: {kind: Service, name: sglang}
    patch: |
      - {op: remove, path: /spec/publishNotReadyAddresses}
  # The requests of a pod whose engine is out move through the Service to the pods that are ready.
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: sglang}
      spec:
        template:
          spec:
            containers:
              - name: watchdog
                env:
                  - {name: SGLANG_WATCHDOG_FALLBACK, value: "http://sglang"}
