"""The weight cache's unit and drop-in under a real systemd, with stand-ins for SGLang."""

import re
import shlex
import sys

import pytest

from support.product import Product
from support.shared import ROOT
from support.simulator import Simulator
from support.systemd import user_manager
from support.waiting import wait_for
from support.weight_cache import WeightCache

pytestmark = pytest.mark.tools

ENGINE, CACHE = "sglang@main.service", "sglang-weight-cache@main.service"


def install(systemd, engine):
    """Only the paths and the user differ from what is shipped; the sandbox is the same."""
    home = systemd.home
    WeightCache(home)
    (home / "main.env").write_text('ARGUMENTS="--tp-size 8"\n')
    # The engine starts only as a client, and only if its daemon is ready where it would look.
    (home / "python").write_text(
        f"""#!/bin/sh
case "$*" in
*weight_cache.daemon*) sleep 1; PYTHONPATH={home} exec {sys.executable} -S "$@";;
*"--weight-cache-mode client") ls "${{SGLANG_WEIGHT_CACHE_SOCKET_TEMPLATE%/*}}/GPU-a.ready" &&
    exec {shlex.join(engine.command)};;
esac
"""
    )
    (home / "python").chmod(0o755)
    (home / "config/systemd/user" / f"{ENGINE}.d").mkdir()
    for name in ("sglang@.service", "sglang-weight-cache@.service", "weight-cache.conf"):
        text = (ROOT / "deploy/systemd" / name).read_text()
        text = re.sub(r"(?m)^(?:User|WorkingDirectory|StateDirectory|Limit\w+)=.*", "", text)
        text = text.replace("/opt/sglang/bin", str(home)).replace("/etc/sglang", str(home))
        paths = f"BindPaths={home}\nBindReadOnlyPaths={ROOT}"
        text = text.replace("[Service]", f"[Service]\n{paths}")
        systemd.add(f"{ENGINE}.d/{name}" if name.endswith(".conf") else name, text)


def test_the_engine_waits_for_the_daemon_and_a_restart_leaves_it_alive():
    engine = Simulator()
    with user_manager() as systemd:
        install(systemd, engine)
        systemd.ctl("start", ENGINE)
        old, daemon = engine.wait_ready().state()["pid"], systemd.show(CACHE, "MainPID")
        assert daemon != "0" and systemd.show(ENGINE, "NRestarts") == "0"
        config = {"restart": {"systemd": {"unit": ENGINE, "user": True}}}
        with Product(engine.url, config=config, env=systemd.env) as product:
            product.wait_state("healthy")
            assert product.cli("restart").returncode == 0
            product.wait_metric("restarts_total", 1, outcome="recovered")
        assert engine.state()["pid"] != old and systemd.show(CACHE, "MainPID") == daemon
        systemd.ctl("stop", CACHE)
        wait_for(lambda: not (systemd.run / "sglang-weight-cache/main").exists(), 5)
