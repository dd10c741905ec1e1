"""How an engine is spread over ranks, from its arguments and its processes' titles. No I/O."""

import contextlib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .command import option
from .loads import MAX_RANKS
from .node import Node, node_of

_RANK = re.compile(r"scheduler|Worker|EngineCore")
_DP = re.compile(r"(?<!_MOE)_DP(\d+)")
_RELEASES_MEMORY = re.compile("--enable-(?:memory-saver|sleep-mode)")
_SIZE_OPTIONS = {
    "tp_size": ("--tp-size", "--tp", "--tensor-parallel-size", "-tp"),
    "pp_size": ("--pp-size", "--pp", "--pipeline-parallel-size", "-pp"),
    "dp_size": ("--dp-size", "--dp", "--data-parallel-size", "-dp"),
    "attn_dp_size": ("--attn-dp-size",),
}


@dataclass(frozen=True, slots=True)
class Layout:
    ranks: int = 0
    """How many rank processes it has on all hosts, or 0 if that is not known."""
    node: Node = field(default_factory=Node)
    dp_attention: bool = False
    on_cpu: bool = False
    releases_memory: bool = False
    """It was started so that it can hand its GPU memory to a trainer."""
    may_have_more_ranks: bool = False
    step_limit: float | None = None
    """The seconds after which it ends itself in the middle of a step, if it has said so."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Layout":
        """`arguments` has the names that `/server_info` uses."""

        def size(name: str) -> int:
            return value if type(value := arguments.get(name)) is int else 1

        dp_attention = bool(arguments.get("enable_dp_attention")) or size("attn_dp_size") > 1
        replicas = 1 if dp_attention else size("dp_size")
        limit, rank = arguments.get("watchdog_timeout"), arguments.get("node_rank")
        rendezvous = arguments.get("dist_init_addr")
        return cls(
            size("tp_size") * size("pp_size") * replicas if "tp_size" in arguments else 0,
            Node(size("nnodes"), rank if type(rank) is int else 0, str(rendezvous or "")),
            dp_attention,
            arguments.get("device") == "cpu",
            bool(arguments.get("enable_memory_saver")),
            step_limit=limit if isinstance(limit, int | float) and 0 < limit < math.inf else None,
        )

    @classmethod
    def from_command(cls, command: Sequence[str]) -> "Layout":
        """For an engine that has not answered `/server_info`, as one that is starting."""
        arguments: dict[str, Any] = {"device": option(command, "--device")}
        for name, spellings in _SIZE_OPTIONS.items():
            for spelling in spellings:
                if re.fullmatch("[0-9]{1,4}", value := option(command, spelling) or ""):
                    arguments[name] = int(value)
        if re.fullmatch(
            r"[0-9]{1,9}(\.[0-9]*)?", limit := option(command, "--watchdog-timeout") or ""
        ):
            arguments["watchdog_timeout"] = float(limit)
        arguments["enable_dp_attention"] = "--enable-dp-attention" in " ".join(command)
        arguments["enable_memory_saver"] = bool(_RELEASES_MEMORY.search(" ".join(command)))
        layout = cls.from_arguments(arguments)
        with contextlib.suppress(ValueError):  # The engine reports an option that is no number.
            layout = replace(layout, node=node_of(command))
        # A config file may hold any size, so until the engine answers, ranks may be missing.
        return replace(layout, may_have_more_ranks=option(command, "--config") is not None)

    def ties_dp_ranks(self, titles: Collection[str]) -> bool:
        """Whether the DP ranks step together, so that one waits whenever another does.

        Independent replicas repeat their titles: `DP0_TP0` and `DP1_TP0`. Under DP attention, or
        with experts spread over the DP ranks, the numbers run on: `DP0_TP0` and `DP1_TP1`. vLLM
        ties the replicas of any mixture-of-experts model, and its titles do not show that.
        """
        ranks = ranks_among(titles)
        numbers_run_on = len({_DP.sub("", title) for title in ranks}) == len(ranks)
        is_vllm = not any(title.startswith("scheduler") for title in ranks)
        return self.dp_attention or numbers_run_on or is_vllm


def dp_size(arguments: Mapping[str, Any]) -> int | None:
    """How many DP ranks there are. Under DP attention, SGLang moves the number to another name."""
    replicas, groups = arguments.get("dp_size"), arguments.get("attn_dp_size")
    if type(replicas) is not int:
        return None
    return replicas * groups if type(groups) is int else replicas


def dp_ranks(arguments: Mapping[str, Any]) -> Sequence[int | None]:
    """The DP ranks that a request can be sent to. `None` stands for an engine's only one."""
    size = dp_size(arguments) or 1
    return range(min(size, MAX_RANKS)) if size > 1 else (None,)


def ranks_among(titles: Collection[str]) -> list[str]:
    """The processes that run the model. Where vLLM has workers, its engine core is not one."""
    ranks = [title for title in titles if _RANK.match(title)]
    return [title for title in ranks if title.startswith("Worker")] or ranks


def dp_rank_of(title: str) -> int | None:
    found = _DP.search(title)
    return int(found[1]) if found else None
