"""Chromium on a watchdog's status page."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from .clients import CHAT, WITH_TOOLS, http
from .product import Product
from .receiver import Receiver
from .simulator import Simulator
from .waiting import free_port, wait_for

PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1100, "height": 900}
TOKEN = "admin-token"


def sign_in(page, token=TOKEN):
    page.get_by_role("textbox", name="Admin token").fill(token)
    page.keyboard.press("Enter")


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def overflowing(page):
    """The elements that reach past the screen's edge, or that scroll sideways."""
    return page.evaluate(
        """() => [...document.querySelectorAll("body :not(.unseen, thead, thead *, svg *)")]
            .filter((each) => each.getBoundingClientRect().right > innerWidth + 1)
            .map((each) => each.outerHTML.slice(0, 80))"""
    )


def ask(url, reply, times=1, at_once=1):
    """Send requests that the simulator answers with this reply, and return their statuses."""
    body = WITH_TOOLS | {"simulate": reply}
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(lambda _: http.post(url + CHAT, json=body).status_code, range(times)))


class Fleet(contextlib.ExitStack):
    """One watchdog before three simulated engines, whose restarts go to a webhook."""

    NAMES = ("alpha", "beta", "gamma")

    def __init__(self, **config):
        super().__init__()
        self._config = config

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.hook = stack.enter_context(Receiver())
            self.engines = {name: Simulator("--dp-size", "2") for name in self.NAMES}
            for engine in self.engines.values():
                stack.callback(engine.start(wait=False).stop)
            self.urls = {name: f"http://127.0.0.1:{free_port()}" for name in self.NAMES}
            listed = [
                {
                    "name": name,
                    "upstream": engine.wait_ready().url,
                    "listen": self.urls[name].removeprefix("http://"),
                    "restart": {"webhook": {"url": self.hook.url}},
                }
                for name, engine in self.engines.items()
            ]
            config = {"engines": listed, "admin_token": TOKEN} | self._config
            self.product = stack.enter_context(Product(None, "--wedged-after", "4s", config=config))
            for name in self.NAMES:
                self.product.wait_state("healthy", name=name)
            self.push(stack.pop_all())
        return self

    def ask(self, name, reply, times=1, at_once=1):
        return ask(self.urls[name], reply, times, at_once)

    def wait_captures(self, name, count):
        wait_for(lambda: self.product.get(f"/api/captures?engine={name}")["total"] >= count)

    def incident(self, name):
        """The engine's newest incident."""
        return wait_for(
            lambda: next(
                (each for each in self.product.incidents() if each["engine"] == name), None
            )
        )
