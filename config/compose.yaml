# For deploy/compose. Prometheus pages through Alertmanager there, so no receiver is set here.
upstream: http://127.0.0.1:30000
listen: 0.0.0.0:30080
admin: 0.0.0.0:30081
restart:
  docker: {container: sglang}
paging:
  # Links in pages. The container's own name leads nowhere; this is the port that is published.
  status_url: http://127.0.0.1:30081
relay:
  # A stream that a restart cuts goes on where it stopped.
  continue_streams: true
# Another host with the same model, which serves while this engine is out.
# fallback: http://gpu-02:30080
