# For deploy/kubernetes. The engine is named after its pod, and secrets come from the environment.
upstream: http://127.0.0.1:30000
listen: 0.0.0.0:30080
admin: 0.0.0.0:30081
restart:
  kubernetes: {method: liveness}
paging:
  # Links in pages. A pod's name leads nowhere; this works after `kubectl port-forward POD 30081`.
  status_url: http://127.0.0.1:30081
relay:
  # A stream that a restart cuts goes on where it stopped.
  continue_streams: true
