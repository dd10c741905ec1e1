"""The real sglang-router as a process. It is light enough to stand before simulators."""

import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from .clients import http
from .real_engine import HOME
from .waiting import free_port, wait_for

_ON_PATH = shutil.which("sglang-router")
VENV = Path(_ON_PATH).resolve().parents[1] if _ON_PATH else HOME / "venv"
ROUTER = [VENV / "bin/python", "-m", "sglang_router.launch_router"]
NEEDS_ROUTER = pytest.mark.skipif(
    not any(VENV.glob("lib/*/site-packages/sglang_router")),
    reason="sglang-router is missing; run .ci/install-tools",
)


class RealRouter:
    """`with RealRouter.before_pair(prefill.url, decode.url) as router: ...`

    Its `url` is known before it starts, so a watchdog that it connects to can start first.
    """

    def __init__(self, workers, *flags, check_every=1):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        words = [*ROUTER, *flags]
        words += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
        words += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        self.command = [*map(str, words), "--health-check-interval-secs", str(check_every)]
        self.process = None
        self._workers = workers

    @classmethod
    def before_pair(cls, prefill, decode, *flags, bootstrap_port=None, **options):
        servers = ["--prefill", prefill, bootstrap_port or free_port(), "--decode", decode]
        return cls(2, "--pd-disaggregation", *servers, *flags, **options)

    @classmethod
    def before_replicas(cls, *urls, **options):
        return cls(len(urls), "--policy", "round_robin", "--worker-urls", *urls, **options)

    def __enter__(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        try:
            wait_for(self._has_its_workers, 120, "the router")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _has_its_workers(self):
        assert self.process.poll() is None, "the router exited"
        try:
            workers = http.get(f"{self.url}/workers", timeout=5).json()["workers"]
        except httpx.TransportError:
            return False
        return sum(worker["is_healthy"] for worker in workers) == self._workers
