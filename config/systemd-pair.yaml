# For deploy/systemd: a prefill/decode pair and its router. Clients pass through the watchdog to
# the router. The prefill and decode servers are monitored and restarted too.
# Install this file as /etc/sglang-watchdog/config.yaml.
state_dir: /var/lib/sglang-watchdog
engines:
  - name: router
    role: router
    upstream: http://127.0.0.1:30000
    listen: 127.0.0.1:30080
    # Requests are held for the prefill and decode servers without this. It has them held when the
    # router itself crashes, too.
    restart:
      systemd: {unit: sglang-router.service}
  - name: prefill
    role: prefill
    upstream: http://127.0.0.1:30010
    # The router connects here, so that a relay can put back what the router drops: a cache salt,
    # and the token ids that continue a DeepSeek V4 turn with tools.
    listen: 127.0.0.1:30090
    log_unit: sglang@prefill.service
    restart:
      systemd: {unit: sglang@prefill.service}
  - name: decode
    role: decode
    upstream: http://127.0.0.1:30020
    listen: 127.0.0.1:30091
    log_unit: sglang@decode.service
    restart:
      systemd: {unit: sglang@decode.service}
recovery:
  groups: [[prefill, decode]]
relay:
  # A stream that a restart cuts goes on where it stopped.
  continue_streams: true
