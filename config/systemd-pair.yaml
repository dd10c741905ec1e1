# For deploy/systemd: a prefill/decode pair and its router. Clients pass through the watchdog to
# the router; the halves are only watched. Install it as /etc/sglang-watchdog/config.yaml.
state_dir: /var/lib/sglang-watchdog
engines:
  - name: router
    role: router
    upstream: http://127.0.0.1:30000
    listen: 127.0.0.1:30080
  - name: prefill
    role: prefill
    upstream: http://127.0.0.1:30010
    log_unit: sglang@prefill.service
    restart:
      systemd: {unit: sglang@prefill.service}
  - name: decode
    role: decode
    upstream: http://127.0.0.1:30020
    log_unit: sglang@decode.service
    restart:
      systemd: {unit: sglang@decode.service}
recovery:
  groups: [[prefill, decode]]
relay:
  # The router has no way to restart, so holding must be asked for.
  hold_requests: true
