# SGLang, the watchdog, Prometheus, Alertmanager and Grafana. From this folder:
#
#     export SGLANG_WATCHDOG_ADMIN_TOKEN=$(openssl rand -hex 16)
#     MODEL=deepseek-ai/DeepSeek-V4-Flash DOCKER_GID=$(stat -c %g /var/run/docker.sock) docker compose up -d
#
# Every port is published on loopback only. Grafana is at http://127.0.0.1:3000.
# The status page at http://127.0.0.1:30081 asks for the token. Without one, all else works, and
# so does `docker compose exec watchdog sglang-watchdog status`.
name: sglang

services:
  # The watchdog finds the engine by its sockets, so the two share a network namespace. This idle
  # container owns it, so that a restart of either leaves the other connected.
  network:
    image: busybox:1.37
    command: [sleep, infinity]
    init: true
    restart: unless-stopped
    user: "65534"
    read_only: true
    cap_drop: [ALL]
    networks:
      default: {aliases: [watchdog]}
    ports: ["127.0.0.1:30080:30080", "127.0.0.1:30081:30081"]

  engine:
    image: lmsysorg/sglang:v0.5.23
    container_name: sglang
    command: >-
      python3 -m sglang.launch_server --model-path ${MODEL:?set MODEL} --tp-size ${TP_SIZE:-8}
      --tool-call-parser auto --reasoning-parser auto --host 127.0.0.1 --port 30000
      --enable-metrics --enable-cache-report
    ipc: host
    network_mode: service:network
    restart: unless-stopped
    volumes:
      - models:/root/.cache
    deploy: &gpus
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  watchdog:
    image: sglang-watchdog:0.2.0
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    # The wrapper sets no-new-privileges itself. As a security_opt, Docker 20.10 and 23 would apply
    # it too early for the wrapper to get its capabilities.
    entrypoint:
      - with-capabilities
      - --inh-caps=+sys_ptrace,+dac_read_search,+syslog
      - --ambient-caps=+sys_ptrace,+dac_read_search,+syslog
      - --no-new-privs
      - sglang-watchdog
    command: [serve]
    network_mode: service:network
    # The host's PID namespace shows the ranks under the ids that the GPU driver lists. The engine's
    # own would not do, because its restart would kill the watchdog.
    pid: host
    # The engine's GPUs, for nvidia-smi. Docker does not set a GPU aside for one container.
    deploy: *gpus
    devices: ["/dev/kmsg:/dev/kmsg:r"] # for the driver's Xid lines
    environment:
      NVIDIA_DRIVER_CAPABILITIES: utility
      SGLANG_WATCHDOG_CONFIG: /etc/sglang-watchdog/config.yaml
      SGLANG_WATCHDOG_ADMIN_TOKEN: # from your shell; the status page and the API need it
    restart: unless-stopped
    stop_grace_period: 45s
    read_only: true
    cap_drop: [ALL]
    cap_add: [SYS_PTRACE, DAC_READ_SEARCH, SYSLOG]
    # Access to Docker's socket is equivalent to root on the host. docs/deployment.md shows how to
    # restrict it.
    group_add: ["${DOCKER_GID:?set DOCKER_GID to the group of the Docker socket}"]
    tmpfs: [/tmp]
    volumes:
      - ../../config/compose.yaml:/etc/sglang-watchdog/config.yaml:ro
      - /var/run/docker.sock:/var/run/docker.sock
      - watchdog:/var/lib/sglang-watchdog

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/watchdog.yml:ro
      - ../../dashboards:/etc/dashboards:ro

volumes:
  models:
  watchdog:
  prometheus:
  alertmanager:
