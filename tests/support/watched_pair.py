"""A router and a watchdog before a real prefill server and a real decode server."""

import contextlib

from .clients import openai_client
from .product import Product
from .real_engine import START_LIMIT
from .real_router import RealRouter
from .receiver import Receiver
from .waiting import free_port, wait_for


def router_before(pair, prefill_relay=None):
    return RealRouter.before_pair(
        prefill_relay or pair["prefill"].url,
        pair["decode"].url,
        bootstrap_port=pair["prefill"].port + 2,
        check_every=10,
    )


@contextlib.contextmanager
def watching(pair, hooks=None, **settings):
    """The layout of config/systemd-pair.yaml. `hooks` has a receiver for each server to restart."""
    outer, inner = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    router = router_before(pair, f"http://{inner}")
    parts = pair | {"router": router}
    engines = {name: {"name": name, "role": name, "upstream": parts[name].url} for name in parts}
    engines["router"]["listen"], engines["prefill"]["listen"] = outer, inner
    config = {"engines": list(engines.values()), "mode": "repair", **settings}
    if hooks:
        config["recovery"] = {"groups": [list(pair)], **settings.get("recovery", {})}
        for name, hook in hooks.items():
            engines[name]["restart"] = {"webhook": {"url": hook.url}}
    with Receiver() as pager, Product(None, "--webhook", pager.url, config=config) as product:
        product.wait_state("healthy", START_LIMIT, "prefill")
        with router:
            for name in parts:
                product.wait_state("healthy", START_LIMIT, name)
            wait_for(lambda: product.status("decode")["evidence"]["processes"], 60)
            yield product, pager, openai_client(f"http://{outer}", timeout=START_LIMIT)
