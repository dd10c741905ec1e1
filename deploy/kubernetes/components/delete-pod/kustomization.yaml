# Restart by deleting the pod through the API, instead of through the engine's liveness probe.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: sglang
      spec:
        template:
          spec:
            serviceAccountName: sglang-watchdog
            containers:
              - name: engine
                livenessProbe: null
              - name: watchdog
                env:
                  - name: SGLANG_WATCHDOG_RESTART__KUBERNETES__METHOD
                    value: delete_pod
                  - name: POD_NAME
                    valueFrom:
                      fieldRef: {fieldPath: metadata.name}
                volumeMounts:
                  - name: api-access
                    mountPath: /var/run/secrets/kubernetes.io/serviceaccount
                    readOnly: true
            volumes:
              # Mounted by hand, so that the engine's container gets no token.
              - name: api-access
                projected:
                  sources:
                    - serviceAccountToken: {path: token}
                    - configMap:
                        name: kube-root-ca.crt
                        items: [{key: ca.crt, path: ca.crt}]
                    - downwardAPI:
                        items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
