"""Finds one engine's processes on a host that is not its first. Every call blocks.

No port leads to them there, and the host may have other engines.
"""

import contextlib
from collections import defaultdict

import psutil

from .node import node_of
from .processes import EngineProcess, ProcessTree, command_of, process_tree, titled_among


def find_follower(rendezvous: str) -> ProcessTree:
    """It is `confirmed` if its command line has this `--dist-init-addr`.

    Otherwise it holds the ranks of the host's only engine that names no other address, if there is
    exactly one. Those can be watched, but nothing shows that they may be killed.
    """
    unnamed: dict[int, list[EngineProcess]] = defaultdict(list)
    for rank in titled_among(list(psutil.process_iter())):
        with contextlib.suppress(psutil.Error, ValueError, StopIteration):
            above = psutil.Process(rank.pid).parents()
            launcher = next(p for p in above if not titled_among([p]))
            node = node_of(command_of(launcher))
            if rendezvous and node.rendezvous == rendezvous and node.rank:
                return process_tree(launcher.pid)
            if not (rendezvous and node.rendezvous):
                unnamed[launcher.pid].append(rank)
    return ProcessTree(tuple(*unnamed.values())) if len(unnamed) == 1 else ProcessTree()
