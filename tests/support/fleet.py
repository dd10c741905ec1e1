"""Engines and the real router, each under a watchdog of its own, as they are in pods."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

from .clients import CHAT, HELLO, http
from .product import Prefixed
from .real_router import RealRouter
from .receiver import Receiver
from .simulator import Simulator
from .waiting import free_port, wait_for

TOKEN = "one-token-for-the-fleet"
_QUICK = ("--wedged-after", "3s", "--restart-after", "5s")
_ROUTER_FLAGS = [
    "--health-check-endpoint=/watchdog/ready",
    "--health-failure-threshold=1",
    "--health-success-threshold=1",
    "--cb-timeout-duration-secs=2",
    "--retry-max-retries=2",
    "--worker-startup-check-interval=1",
]


class Fleet(contextlib.ExitStack):
    """`with Fleet() as fleet: fleet.start(p="prefill", d="decode")`. `config` is for them all."""

    def __init__(self, **config):
        super().__init__()
        self.config, self.engines, self.watchdogs = config, {}, {}
        self.pager = self.enter_context(Receiver())
        self._clients = self.enter_context(ThreadPoolExecutor(16))

    def start(self, *flags, **roles):
        for name, role in roles.items():
            self.add(name, role, *flags)
        words = ["--policy", "round_robin"]
        if "prefill" in roles.values():
            words.append("--pd-disaggregation")
            for name, role in roles.items():
                words += [f"--{role}", self.engines[name].url, *[free_port()] * (role == "prefill")]
        else:
            words += ["--worker-urls", *(engine.url for engine in self.engines.values())]
        router = RealRouter(len(roles), *words, *_ROUTER_FLAGS)
        own = {"relay": {"continue_streams": True}}
        self.router = self._watch("router", router.command, int(router.url.split(":")[-1]), own)
        self.wait_for_members(dict.fromkeys(roles, "healthy"))
        wait_for(lambda: self.ask().result().is_success, 60, "the router to serve")
        for name in roles:
            wait_for(lambda name=name: self.watchdogs[name].status()["routers"] == ["router"])
        return self

    def add(self, name, role, *flags, **config):
        mode = "null" if role == "regular" else role
        engine = Simulator("--disaggregation-mode", mode, "--load-delay", 1, *flags)
        own = {"relay": {"hold_requests": False}} | config
        self.engines[name] = engine
        self._watch(name, engine.command, engine.port, own).wait_state("healthy")
        return engine

    def register(self, url, role):
        worker = {"url": url, "worker_type": role}
        http.post(f"{self.router.url}/workers", json=worker).raise_for_status()

    def unregister(self, url):
        workers = http.get(f"{self.router.url}/workers").json()["workers"]
        (found,) = (each["id"] for each in workers if each["url"] == url)
        http.delete(f"{self.router.url}/workers/{found}").raise_for_status()

    def _watch(self, name, command, port, own):
        config = {"admin_token": TOKEN, "name": name} | self.config | own
        home = self.enter_context(tempfile.TemporaryDirectory())  # They share no key file.
        env = {"XDG_STATE_HOME": home}
        flags = *_QUICK, "--webhook", self.pager.url
        self.watchdogs[name] = Prefixed(command, port, *flags, config=config, env=env)
        return self.enter_context(self.watchdogs[name])

    def control(self, name, action, **body):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return self.watchdogs[name].post(f"/api/{action}", json=body, headers=headers)

    def ask(self, body=HELLO):
        return self._clients.submit(http.post, self.router.url + CHAT, json=body)

    def members(self):
        return {each["name"]: each["state"] for each in self.router.status()["members"]}

    def wait_for_members(self, states):
        wait_for(lambda: self.members() == states, 60, f"the members {states}")

    def held(self):
        return self.router.status()["relay"]["held"]

    def paged(self):
        firing = {page["id"]: page for page in self.pager.pages(status="firing")}
        return [(page["engine"], page["kind"]) for page in firing.values()]

    def restarts(self):
        """Of each watchdog that runs, and has begun one."""
        running = {
            name: each for name, each in self.watchdogs.items() if each.process.poll() is None
        }
        counts = {name: each.log().count("restart started") for name, each in running.items()}
        return {name: count for name, count in counts.items() if count}
