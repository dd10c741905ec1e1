"""The product as its own process, driven the way an operator drives it."""

import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from .waiting import free_port, wait_for

COMMAND = [sys.executable, "-m", "sglang_watchdog"]


def cli(*arguments, input=None, env=None, timeout=120):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=input,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


class Product:
    """`with Product(engine.url, "--mode", "repair") as product: ...`

    It starts `sglang-watchdog serve`, or `sglang-watchdog run` if the engine's `command` is given.
    A `config` that lists `engines` must give each of them its own addresses.
    """

    def __init__(self, upstream, *flags, config=None, command=None, env=None, state_dir=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="watchdog-test-")
        scratch = Path(self._scratch.name)
        self.port, self.admin_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        self.state_dir = Path(state_dir or scratch / "state")
        self.config_file = scratch / "config.yaml"
        self.process = None
        self._log = scratch / "log"
        self._env = env or {}
        self._http = httpx.Client(base_url=self.admin_url, trust_env=False, timeout=60)
        words = ["run" if command else "serve", "--state-dir", self.state_dir]
        words += ["--admin", f"127.0.0.1:{self.admin_port}"]
        if "engines" not in (config or {}):
            words += ["--listen", f"127.0.0.1:{self.port}"]
        if upstream:
            words += ["--upstream", upstream]
        if config is not None:
            self.config_file.write_text(yaml.safe_dump(config))
            words += ["--config", self.config_file]
        words += [*flags, *(["--", *command] if command else [])]
        self.command = [*COMMAND, *map(str, words)]

    def __enter__(self):
        return self.start()

    def __exit__(self, failed, *_):
        self.stop()
        if failed:
            print(self.log()[-20_000:])
        self._http.close()
        self._scratch.cleanup()

    @property
    def pid(self):
        """That of the process which serves. `process` is its supervisor."""
        return self.get("/api/status")["pid"]

    def admin_at(self, url):
        """For a watchdog whose flags give `--admin` another address."""
        self.admin_url = self._http.base_url = url

    def reach_with(self, *, token=None, verify=True, scheme="http"):
        """For a watchdog that needs its token for everything, or has TLS."""
        self._http.close()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(headers=headers, verify=verify, trust_env=False, timeout=60)
        self.admin_at(f"{scheme}://127.0.0.1:{self.admin_port}")
        return self

    def launch(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self._env,
            )

    def start(self):
        self.launch()
        try:
            wait_for(self._is_listening, 90, "the watchdog to listen")
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        """End it as a service manager would: SIGTERM, then SIGKILL."""
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(15)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()

    def kill(self):
        """Kill its supervisor, and wait for the serving process to follow."""
        serving = os.pidfd_open(self.pid)
        self.process.kill()
        self.process.wait()
        assert select.select([serving], [], [], 30)[0], "it has outlived its supervisor"
        os.close(serving)

    def _is_listening(self):
        assert self.process.poll() is None, f"the watchdog exited:\n{self.log()}"
        try:
            return self._http.get("/livez").is_success
        except httpx.TransportError:
            return False

    def log(self):
        return self._log.read_text(errors="replace")

    def cli(self, *arguments, **options):
        """Run a command, with environment variables that point it at this watchdog's state."""
        found_by = {
            "SGLANG_WATCHDOG_ADMIN": f"127.0.0.1:{self.admin_port}",
            "SGLANG_WATCHDOG_STATE_DIR": str(self.state_dir),
        }
        return cli(*arguments, env=found_by | options.pop("env", {}), **options)

    def request(self, method, path, **options):
        return self._http.request(method, path, **options)

    def get(self, path, **options):
        return self._http.get(path, **options).raise_for_status().json()

    def post(self, path, **options):
        return self._http.post(path, **options)

    def status(self, name=None):
        engines = self.get("/api/status")["engines"]
        return next(engine for engine in engines if name in (None, engine["name"]))

    def incidents(self):
        return self.get("/api/incidents")["incidents"]

    def wait_state(self, state, timeout=60, name=None):
        def reached():
            status = self.status(name)
            return status if status["state"] == state else None

        return wait_for(reached, timeout, f"the state {state}")

    def samples(self):
        families = text_string_to_metric_families(self._http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels. There must be some."""
        name = "sglang_watchdog_" + name.removeprefix("sglang_watchdog_")
        found = [
            sample.value
            for sample in self.samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert found, f"there is no {name} with {labels}"
        return sum(found)

    def wait_metric(self, name, at_least, timeout=30, **labels):
        wait_for(lambda: self.metric(name, **labels) >= at_least, timeout, f"{name} {labels}")
        return self.metric(name, **labels)


class Prefixed(Product):
    """`run --take-port -- COMMAND`, whose `--port` is `port`. `bare` gives it no other flag."""

    def __init__(self, command, port, *flags, bare=False, **options):
        super().__init__(None, "--take-port", *flags, command=command, **options)
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        at = self.command.index("--listen")
        del self.command[at : at + 2]
        if bare:
            self.command = [*COMMAND, "run", "--take-port", "--", *command]
            self.admin_at("http://127.0.0.1:30081")
