# From the root of the checkout:
#
#     docker build --file deploy/docker/Dockerfile --tag sglang-watchdog:0.2.0 .

# It must be based on glibc, as Alpine is not, or the injected nvidia-smi cannot run.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
RUN pip install --no-cache-dir uv==0.13.15
# Debian drops old package versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends patchelf \
    && rm -rf /var/lib/apt/lists/*
ENV UV_NO_CACHE=1 \
    UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock README.md LICENSE deploy/docker/bundle ./
COPY watchdog watchdog
# An init container can copy this folder into any other image's pod; docs/kubernetes.md shows how.
RUN ./bundle . /opt/sglang-watchdog

FROM ${PYTHON_IMAGE}
# A process that is not root loses the container's added capabilities as it starts, unless its
# executable has them as file capabilities. `with-capabilities` is a copy of setpriv that has them,
# and passes them on to the command that it runs. It can never gain more than the container was
# given. deploy/compose/compose.yaml shows its use.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libcap2-bin procps \
    && rm -rf /var/lib/apt/lists/* \
    && cp /usr/bin/setpriv /usr/local/bin/with-capabilities \
    && setcap cap_sys_ptrace,cap_dac_read_search,cap_syslog=p /usr/local/bin/with-capabilities \
    && groupadd --gid 10001 sglang-watchdog \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/sglang-watchdog \
        --shell /usr/sbin/nologin sglang-watchdog \
    && install --directory --owner 10001 --group 10001 --mode 700 /var/lib/sglang-watchdog
COPY --from=build /opt/sglang-watchdog /opt/sglang-watchdog
# Of the driver, a container that is given GPUs needs only nvidia-smi and its library.
ENV PATH=/opt/sglang-watchdog/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=utility \
    SGLANG_WATCHDOG_STATE_DIR=/var/lib/sglang-watchdog
USER 10001:10001
EXPOSE 30080 30081
# A listener that speaks TLS resets a plain request, which also shows that it runs.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s \
    CMD ["python", "-S", "-c", "import contextlib, http.client as h\nc = h.HTTPConnection('127.0.0.1', 30081); c.request('GET', '/livez')\nwith contextlib.suppress(ConnectionResetError): assert c.getresponse().status == 200"]
ENTRYPOINT ["sglang-watchdog"]
CMD ["--help"]
