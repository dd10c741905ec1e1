"""An engine on two hosts, with stand-ins for its ranks. Both hosts are this one."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil

from . import split_engine
from .product import COMMAND, Prefixed
from .waiting import free_port, free_ports, wait_for

TOKEN = {"SGLANG_WATCHDOG_WORKER_TOKEN": "a-token-for-this-test"}
QUICK = {"health": {"wedged_after": "4s"}, "recovery": {"restart_after": "5s", "min_interval": 1}}


class Hosts(ExitStack):
    def __init__(self):
        super().__init__()
        self.products = []
        self.rendezvous, self.ports = f"127.0.0.1:{free_ports(84)}", [free_port(), free_port()]

    def command(self, rank):
        place = ["--tp", "2", "--nnodes", "2", "--node-rank", str(rank)]
        place += ["--dist-init-addr", self.rendezvous, "--port", str(self.ports[rank])]
        return [sys.executable, split_engine.__file__, *place]

    def prefixed(self, rank, *flags, **variables):
        command, port = self.command(rank), self.ports[rank]
        product = Prefixed(command, port, *flags, config=QUICK, env=TOKEN | variables)
        self.products.append(product)
        return self.enter_context(product)

    def bare(self, rank):
        process = subprocess.Popen(self.command(rank), start_new_session=True)
        self.callback(end_group, process)
        wait_for(lambda: self.rank(rank))
        return process

    def rank(self, number):
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or [""]
            if words[0] == f"sglang::scheduler_TP{number}" and self.rendezvous in words:
                return process
        return None

    def worker(self):
        command = [*COMMAND, "worker", "--listen", str(port := free_port())]
        self.callback(end_group, subprocess.Popen(command, env=os.environ | TOKEN, process_group=0))
        return f"127.0.0.1:{port}"


def end_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def wait_until_whole(head):
    """A stand-in may serve before its worker has reported."""
    head.wait_state("healthy")
    wait_for(lambda: len(head.status()["evidence"]["processes"]) == 3)
