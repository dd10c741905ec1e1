# For deploy/kubernetes. The engine's name is the pod's, and secrets come from the environment.
upstream: http://127.0.0.1:30000
listen: 0.0.0.0:30080
admin: 0.0.0.0:30081
restart:
  kubernetes: {method: liveness}
