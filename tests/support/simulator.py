"""The simulated engine as a process, and a handle on its control API (docs/simulator.md)."""

import json
import subprocess
import sys
import urllib.error
import urllib.request

from support.waiting import free_port, wait_for

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def parser_flags(parser, **more):
    """The flags of a simulator that says that it runs this tool-call parser."""
    return "--server-info", json.dumps({"tool_call_parser": parser} | more)


class Simulator:
    """`with Simulator("--dp-size", "2") as engine: ...`

    To let the product start it, pass `command` to `Product`, and call `wait_ready`, not `start`.
    """

    def __init__(self, *flags, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        module = [sys.executable, "-m", "sglang_watchdog.simulator"]
        self.command = [*module, "--port", str(self.port), *map(str, flags)]
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self, wait=True):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        try:
            return self.wait_ready() if wait else self
        except BaseException:
            self.stop()
            raise

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self):
        self.stop()
        return self.start()

    def wait_ready(self):
        def ready():
            assert not self.process or self.process.poll() is None, "the simulator exited"
            return (self.state() or {}).get("ready")

        wait_for(ready, 60, "the simulator")
        return self

    def state(self):
        """pid, ready, paused, open_requests and faults; None while nothing listens."""
        try:
            return self._call("state")
        except OSError:
            return None

    def set(self, **faults):
        """Change the named fields of `sglang_watchdog.simulator.faults.Faults`."""
        self._call("faults", faults)

    def wedge(self, kind="engine", rank=0):
        self.set(wedge=kind, wedged_rank=rank)

    def heal(self):
        self.set(wedge=None, bad_share=0)

    def script(self, *replies, match="", repeat=False, **common_fields):
        """Queue replies: dicts of `Reply` fields, or kinds of bad turn.

        Further keyword arguments, such as `piece=3` or `delay=0.01`, are added to each dict.
        """
        replies = [reply | common_fields if isinstance(reply, dict) else reply for reply in replies]
        self._call("script", {"replies": replies, "match": match, "repeat": repeat})

    def reset(self):
        """Forget faults, scripts, the prefix cache and the journal."""
        self._call("reset", {})

    def requests(self):
        """Generation requests other than canaries, oldest first, as dicts of `Entry` fields."""
        return [entry for entry in self._call("requests")["generations"] if not entry["probe"]]

    def canaries(self):
        return [entry for entry in self._probes() if "return_logprob" not in entry["body"]]

    def integrity_probes(self):
        return [entry for entry in self._probes() if "return_logprob" in entry["body"]]

    def _probes(self):
        return [entry for entry in self._call("requests")["generations"] if entry["probe"]]

    def calls(self, path):
        """Requests for any other path, such as `/flush_cache`."""
        return [entry for entry in self._call("requests")["others"] if entry["path"] == path]

    def cancellations(self):
        """When clients hung up on generation requests, by `time.monotonic`."""
        return sorted(entry["cancelled_at"] for entry in self.requests() if entry["cancelled_at"])

    def _call(self, name, body=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with _DIRECT.open(f"{self.url}/simulator/{name}", data, timeout=30) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise ValueError(error.read().decode()) from None
