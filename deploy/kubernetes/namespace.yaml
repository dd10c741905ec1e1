apiVersion: v1
kind: Namespace
metadata:
  name: sglang
  labels:
    # The baseline standard forbids the two capabilities that stacks need.
    pod-security.kubernetes.io/enforce: privileged
