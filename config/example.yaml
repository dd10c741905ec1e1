# Only `upstream` is required. docs/configuration.md lists every key.
# An environment variable (SGLANG_WATCHDOG_HEALTH__WEDGED_AFTER=30s) overrides this file, and a flag
# overrides both.

name: sglang                      # the engine's name in metrics and pages
upstream: http://127.0.0.1:30000  # the engine's URL
listen: 127.0.0.1:30080           # where clients connect
admin: 127.0.0.1:30081            # metrics, the API and the status page
mode: observe                     # or repair, which rewrites bad responses
# fallback: http://gpu-02:30080   # the same model elsewhere, for when this engine is out
# state_dir: /var/lib/sglang-watchdog

# A secret is the value itself, {file: PATH} or {env: NAME}.
# api_key: {file: /etc/sglang/api-key}   # the engine's key, for the watchdog's own probes
# admin_token: {env: ADMIN_TOKEN}        # needed for the API, unless `admin` is on loopback

# tls:                            # for the admin listener, and between an engine's hosts
#   cert: /etc/sglang-watchdog/tls.crt
#   key: /etc/sglang-watchdog/tls.key
#   ca: /etc/sglang-watchdog/ca.crt
#   server_name: sglang-watchdog  # the name in the certificate

relay:
  continue_streams: true          # a stream that a restart cuts goes on where it stopped

health:
  wedged_after: 20s               # page after this long without progress

recovery:
  # restart_after: 120s           # for an unproven wedge; unset, it waits longer for unseen GPUs
  dry_run: false                  # true only reports what would be done

# Choose one way to restart the engine. With none, the watchdog only reports failures.
# restart:
#   command: supervisorctl restart sglang
#   systemd: {unit: sglang.service}
#   docker: {container: sglang}
#   kubernetes: {method: liveness}
#   webhook: {url: "https://ops.example.com/restart"}

spikes:
  threshold: 2%

# paging:
#   receivers:
#     - {type: pagerduty, routing_key: {file: /etc/sglang-watchdog/pagerduty}, min_severity: critical}
#     - {type: slack, url: {env: SLACK_WEBHOOK_URL}}
#     - {type: alertmanager, url: "http://127.0.0.1:9093"}

captures:
  keep_text: true                 # false stores no model output, and holds no prompt
  keep_prompts: false             # true writes bad responses' prompts to disk too
