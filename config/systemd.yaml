# For deploy/systemd: one engine, sglang@main. Install it as /etc/sglang-watchdog/config.yaml.
name: main
upstream: http://127.0.0.1:30000
listen: 127.0.0.1:30080
state_dir: /var/lib/sglang-watchdog
log_unit: sglang@main.service
restart:
  systemd: {unit: sglang@main.service}
relay:
  # A stream that a restart cuts goes on where it stopped.
  continue_streams: true
# Another host with the same model, which serves while this engine is out.
# fallback: http://gpu-02:30080
