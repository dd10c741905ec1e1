"""The relays that are compared, each as one process in front of the same source."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from support.clients import CHAT, http
from support.product import Product
from support.receiver import Receiver, Reply
from support.waiting import free_port, wait_for

_NGINX = """daemon off; master_process off; pid {folder}/pid; error_log {folder}/log;
events {{ worker_connections 16384; }}
http {{
  access_log off; client_max_body_size 0; client_body_buffer_size 1m; keepalive_requests 100000000;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  upstream engine {{ server 127.0.0.1:{upstream}; keepalive 4096; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://engine; proxy_http_version 1.1; proxy_buffering off;
      proxy_set_header Connection "";
    }}
  }}
}}"""


class Peer:
    def __init__(self, port, pid, product=None):
        self.port, self.product, self._process = port, product, psutil.Process(pid)

    def cpu(self):
        times = self._process.cpu_times()
        return times.user + times.system

    def memory(self):
        return self._process.memory_info().rss


@contextlib.contextmanager
def _started(command, port):
    def answers():
        with contextlib.suppress(httpx.TransportError):
            request = {"model": "bench", "messages": [{"role": "user", "content": "Hello"}]}
            return http.post(f"http://127.0.0.1:{port}{CHAT}", json=request).is_success

    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=Path(__file__).parents[1]
    )
    try:
        wait_for(answers, 60, " ".join(command))
        yield Peer(port, process.pid)
    finally:
        process.kill()
        process.wait()


def source():
    port = free_port()
    return _started([sys.executable, "-m", "bench.source", str(port)], port)


@contextlib.contextmanager
def _tracing(variant):
    """The variables with which the watchdog traces all requests, or 1% of them, or none."""
    if share := {"traced": "1", "sampled": "0.01"}.get(variant):
        with Receiver(default=Reply(body=b"")) as collector:
            yield {
                "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
                "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
                "OTEL_TRACES_SAMPLER_ARG": share,
            }
            assert collector.requests or variant == "sampled"
    else:
        yield {}


@contextlib.contextmanager
def peer(name, upstream):
    port, url = free_port(), f"http://127.0.0.1:{upstream.port}"
    if name == "direct":
        yield upstream
    elif name == "nginx":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "conf").write_text(
                _NGINX.format(folder=folder, upstream=upstream.port, port=port)
            )
            with _started(["nginx", "-c", f"{folder}/conf"], port) as started:
                yield started
    elif name == "sglang-router":
        flags = (
            f"--host 127.0.0.1 --port {port} --worker-urls {url} --policy round_robin --log-level "
            "error"
        )
        flags += f" --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        with _started(
            [sys.executable, "-m", "sglang_router.launch_router", *flags.split()], port
        ) as started:
            yield started
    else:
        mode, _, variant = name.partition("-")
        config = {"repair": {"parser": "deepseekv4"}}
        config |= {"relay": {"continue_streams": False}} if variant == "no-cont" else {}
        with (
            _tracing(variant) as env,
            Product(url, "--mode", mode, config=config, env=env) as product,
        ):
            product.wait_state("healthy")
            yield Peer(product.port, product.pid, product)
            product.process.kill()
