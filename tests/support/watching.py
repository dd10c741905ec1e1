"""A watchdog with short limits, a pager, and a restart command that only leaves a mark."""

import contextlib
import json
import socket
import time
from urllib.parse import urlsplit

import httpx

from .receiver import Receiver
from .upgrading import Upgradable
from .waiting import wait_for

KEY = "sesame-key"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


class Watched(Upgradable):
    def __init__(self, upstream, pager, wedged_after, restart_after, config):
        super().__init__(upstream, "--webhook", pager.url, config=config)
        self.pager, self._mark = pager, self.config_file.with_name("restarted")
        self.command += ["--restart-command", f"touch {self._mark}"]
        self.command += ["--wedged-after", f"{wedged_after}s"]
        self.command += ["--restart-after", f"{restart_after}s"]

    @property
    def restarted(self):
        return self._mark.exists()

    def wait_for_restart(self, timeout=30):
        wait_for(lambda: self.restarted, timeout, "the restart")

    def listens(self):
        with contextlib.suppress(httpx.TransportError):
            return self.request("GET", "/livez").is_success
        return False


@contextlib.contextmanager
def watching(engine, *, wedged_after=2, restart_after=4, **config):
    with (
        Receiver() as pager,
        Watched(engine.url, pager, wedged_after, restart_after, config) as watched,
    ):
        watched.wait_state("healthy")
        yield watched


def wait_for_polls(engine, count):
    """Wait until the watchdog has asked the simulator for its statistics this many more times."""
    enough = len(engine.calls("/v1/loads")) + count
    wait_for(lambda: len(engine.calls("/v1/loads")) >= enough, 60, f"{count} polls")


def hang_up_on(url, body, *, headers=None, method="POST", after=0.0, when=None, sent_share=1.0):
    """Send a request, or a share of its body, read nothing, and close the connection."""
    parts, data = urlsplit(url), json.dumps(body).encode()
    fields = {"Host": parts.netloc, "Content-Type": "application/json", "Content-Length": len(data)}
    lines = [f"{name}: {value}\r\n" for name, value in (fields | (headers or {})).items()]
    head = f"{method} {parts.path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()
    with socket.create_connection((parts.hostname, parts.port)) as connection:
        connection.sendall(head + data[: round(len(data) * sent_share)])
        time.sleep(after)
        if when:
            wait_for(when, what="the moment to hang up")
