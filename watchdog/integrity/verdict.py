"""Decides from the reads whether an engine returns wrong data, and says where. No I/O."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..common.statistics import exceeds, fisher_p_value
from .reads import TIERS, Corruption, Fault, Read, Source, Tally, tally

WINDOW = 3 * 3600.0
"""How long a read counts. The lower tiers may give only a few reads an hour."""
CONFIRMING_READS = 3
_NOISE_SHARE, _CONFIDENCE = 0.001, 0.9998
"""Noise may make a read look wrong now and then. A fault must surely do so more often than this."""
VIOLATION_LASTS = 600.0
_FLUKE = 1e-4
"""The chance that a fault which goes on gives as many sound reads in a row as end an incident."""
_FEWEST_SOUND, _MOST_SOUND = 20, 300
_USUAL_SHARE = 0.15
"""The share of wrong reads that is assumed when none is remembered, as after a restart."""
_VIOLATION = "The engine's own check logged a kv_canary violation."


class Setting(NamedTuple):
    """What is known besides the reads."""

    tiers: tuple[Source, ...] = TIERS
    """The tiers that the engine may have now."""
    paired: bool = False
    """The probes go through a router to a prefill and a decode server."""
    violation_at: float = -math.inf
    """When the engine last logged a `kv_canary` violation."""
    remark: str = ""
    """A sentence on other signs, which add to a page and never open one."""
    dp_ranks: tuple[int | None, ...] | None = None
    """The ranks that it has now. None for a router, which does not tell."""


def judge(
    reads: Iterable[Read], before: Corruption | None, setting: Setting, now: float
) -> Corruption | None:
    """The reads are those since the last fault ended, oldest first."""
    counted = [r for r in reads if r.source in (*TIERS, Source.UNCACHED) and now - r.at < WINDOW]
    separate = [read for read in counted if not read.control]
    violated = now - setting.violation_at < VIOLATION_LASTS
    known = before if before and before.fault is not Fault.KV_CANARY else None
    if (began_at := known.began_at if known else _confirmed_since(separate)) is not None:
        since_first = [read for read in counted if read.at >= began_at]
        if sum(read.wrong for read in since_first) >= CONFIRMING_READS:
            known = _locate(since_first, began_at, setting, violated)
        if known and (violated or not _is_gone(known, since_first, setting)):
            return known
    if violated:
        began_at = before.began_at if before else setting.violation_at
        since = tally(read for read in counted if read.at >= began_at)
        probed = f" Since then, {since.describe()}." if since.total else ""
        return Corruption(Fault.KV_CANARY, _VIOLATION + probed, began_at, since)
    return None


def _confirmed_since(reads: Sequence[Read]) -> float | None:
    """The time of the first of some wrong reads that lie too close together to be noise.

    Each tier of each rank is also judged alone, so that the sound ones do not hide it.
    """
    places = {(read.source, read.dp_rank) for read in reads if read.wrong}
    groups = [reads, *([r for r in reads if (r.source, r.dp_rank) == place] for place in places)]
    starts = []
    for group in groups:
        wrong = [number for number, read in enumerate(group) if read.wrong]
        for skipped, first in enumerate(wrong[: 1 - CONFIRMING_READS]):
            if exceeds(len(wrong) - skipped, wrong[-1] - first + 1, _NOISE_SHARE, _CONFIDENCE):
                starts.append(group[first].at)
    return min(starts, default=None)


def _is_gone(corruption: Corruption, reads: Sequence[Read], setting: Setting) -> bool:
    """Only reads from the tiers and ranks that went wrong can show it."""
    if corruption.fault is Fault.CACHE:
        tiers = set(corruption.tiers or TIERS) & set(setting.tiers)
        if not tiers:
            return True  # The engine now runs without them.
        reads = [read for read in reads if read.source in tiers]
    there = corruption.dp_ranks if setting.dp_ranks is None else setting.dp_ranks
    if ranks := set(corruption.dp_ranks) & set(there):
        reads = [read for read in reads if read.dp_rank in ranks]
    places = [place for place, read in enumerate(reads) if read.wrong]
    sound = len(reads) - (places[-1] + 1 if places else 0)
    # The first few wrong reads may lie close by chance, so the estimate leans to a lower share.
    share = len(places) / (places[-1] - places[0] + _FEWEST_SOUND) if places else _USUAL_SHARE
    needed = math.log(_FLUKE) / math.log1p(-min(share, 0.5))
    return sound >= min(max(needed, _FEWEST_SOUND), _MOST_SOUND)


def _locate(reads: Sequence[Read], began_at: float, setting: Setting, violated: bool) -> Corruption:
    wrong, counts = [read for read in reads if read.wrong], tally(reads)
    tiers = tuple(tier for tier in TIERS if any(read.source is tier for read in wrong))
    ranks = tuple(sorted({read.dp_rank for read in wrong if read.dp_rank is not None}))
    fault = _fault(wrong, counts, setting.paired)
    where = [counts.describe()]
    if fault is Fault.CACHE:
        every = "all " if len(tiers) == 1 and not counts.uncached_wrong else ""
        where.append(f"{every}from the {_listed(tiers)} tier{'s' * (len(tiers) > 1)}")
    if ranks:
        where.append(f"on DP rank{'s' * (len(ranks) > 1)} {_listed(ranks)}")
    sentences = [", ".join(where) + "."]
    elsewhere = [read for read in reads if read.dp_rank not in (None, *ranks)]
    if elsewhere:
        sentences.append(f"On other ranks, 0 of {len(elsewhere)} reads were wrong.")
    if fault is Fault.TRANSFER:
        sentences.append("Prefill read the prompt rightly, and decode then gave a wrong answer.")
    sentences += filter(None, (_VIOLATION * violated, setting.remark))
    return Corruption(fault, " ".join(sentences), began_at, counts, tiers, ranks)


def _fault(wrong: Sequence[Read], counts: Tally, paired: bool) -> Fault:
    if paired and sum(read.only_in_decode for read in wrong) > len(wrong) / 2:
        return Fault.TRANSFER
    cached, uncached = (
        (counts.cached_wrong, counts.cached),
        (counts.uncached_wrong, counts.uncached),
    )
    a_fluke = counts.uncached_wrong < CONFIRMING_READS and fisher_p_value(*cached, *uncached) < 0.01
    return Fault.CACHE if a_fluke or not counts.uncached_wrong else Fault.COMPUTATION


def _listed(items: Sequence[object]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last
