"""Decides from the reads whether an engine returns wrong data, and says where. No I/O."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...common.statistics import exceeds, fisher_p_value, interval
from .reads import TIERS, USUAL_SHARE, Corruption, Fault, Read, ReadCounts, Source, tally

WINDOW = 3 * 3600.0
"""How long a read counts towards a new fault. The lower tiers may give only a few an hour."""
MAX_READS = 4096
CONFIRMING_READS = 3
_NOISE_SHARE, _CONFIDENCE = 0.001, 0.9998
"""Noise may make a read look wrong now and then. A fault must surely do so more often than this."""
VIOLATION_LASTS = 600.0
_FLUKE = 1e-5
"""The accepted chance that a fault which still goes on is resolved by a run of correct reads."""
_UNSEEN = 1e-3
"""The accepted chance that a fault began earlier than its exposure is taken to."""
_FEWEST_CORRECT = 20
_EXTRA_READS = 6
"""Added to the total of a fault's first reads, which overstate its share."""
_VIOLATION = "The engine's own check logged a kv_canary violation."


class Circumstances(NamedTuple):
    """What is known besides the reads."""

    tiers: tuple[Source, ...] = TIERS
    """The tiers that the engine may have now."""
    paired: bool = False
    """The probes go through a router to a prefill and a decode server."""
    violation_at: float = -math.inf
    """When the engine last logged a `kv_canary` violation."""
    dp_size: int | None = None
    """How many ranks it has now, if that is known."""
    takes_probes: bool = True
    serving_since: float = -math.inf
    """Since when it has been watched and has had no outage."""
    audits: bool = True
    """Audits are switched on."""
    routed: bool = False
    """The probes go through a pair's router, so a wrong one may have been on any rank."""


def judge(
    reads: Iterable[Read], before: Corruption | None, setting: Circumstances, now: float
) -> Corruption | None:
    """The reads are those since the last fault ended, oldest first."""
    every = list(reads)
    counted = [read for read in every if read.source in (*TIERS, Source.UNCACHED)]
    separate = [read for read in counted if not read.control and now - read.at < WINDOW]
    violated = now - setting.violation_at < VIOLATION_LASTS
    known = before if before and before.fault is not Fault.KV_CANARY else None
    if (began_at := known.began_at if known else _confirmed_since(separate)) is not None:
        since_first = [read for read in counted if read.at >= began_at]
        if any(read.wrong for read in since_first):
            is_new, known = not known, _locate(since_first, began_at, setting, violated, known)
            first = min(min(read.at, read.served_at) for read in since_first if read.wrong)
            if is_new or first < known.exposed_since:
                known = replace(known, exposed_since=_exposed_since(known, counted, first))
        all_correct = len(every) >= MAX_READS and not any(read.wrong for read in counted)
        if known and (violated or not _is_gone(known, since_first, setting, all_correct)):
            return known
    if violated:
        began_at = before.began_at if before else setting.violation_at
        since = tally(read for read in counted if read.at >= began_at)
        probed = f" Since then, {since.describe()}." if since.total else ""
        return Corruption(Fault.KV_CANARY, _VIOLATION + probed, began_at, since)
    if before and before.fault is Fault.KV_CANARY:
        # The check runs only on work, so a quiet log alone shows nothing.
        quiet_since = max(setting.violation_at, setting.serving_since)
        worked = sum(read.at > quiet_since for read in every) >= _FEWEST_CORRECT
        if now - quiet_since < VIOLATION_LASTS or (setting.takes_probes and not worked):
            return before
    return None


def _confirmed_since(reads: Sequence[Read]) -> float | None:
    """The time of the first of some wrong reads that lie too close together to be noise.

    Each tier of each rank is also judged alone, so that the correct ones do not hide it.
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


def _is_gone(
    corruption: Corruption, reads: Sequence[Read], setting: Circumstances, all_correct: bool
) -> bool:
    """Only reads from each tier and rank that went wrong can show it.

    `all_correct` says that every read in the full history is correct, which is always enough.
    """
    if corruption.least_tokens and not setting.audits:
        return True  # Nothing can show it any more, and its resolve says so.
    tiers: set[Source] = set()
    if corruption.fault is Fault.CACHE:
        if not set(corruption.tiers or TIERS) & set(setting.tiers):
            return True  # The engine now runs without them.
        tiers = set(corruption.tiers) & set(setting.tiers)
    size = setting.dp_size or math.inf
    ranks = {rank for rank in corruption.dp_ranks if rank < size and size > 1}
    there = _where(reads, corruption.fault, tiers, ranks, corruption.least_tokens)
    last_wrong = max((read.at for read in reads if read.wrong), default=-math.inf)
    correct = [read for read in there if read.at > last_wrong]
    needed = 0.0 if all_correct else math.log(_FLUKE) / math.log1p(-corruption.share)
    parts = [sum(read.source is tier for read in correct) for tier in tiers]
    parts += [sum(read.dp_rank == rank for read in correct) for rank in ranks]
    each_needs = max(needed / max(len(tiers), len(ranks), 1), _FEWEST_CORRECT)
    return len(correct) >= max(needed, _FEWEST_CORRECT) and all(n >= each_needs for n in parts)


def _where(
    reads: Sequence[Read],
    fault: Fault,
    tiers: Collection[Source],
    ranks: Collection[int],
    least_tokens: int,
) -> list[Read]:
    """The reads that could have shown such a fault."""
    reads = [read for read in reads if read.turn_tokens >= least_tokens]
    if least_tokens and fault is not Fault.CACHE:
        reads = [read for read in reads if read.weighed or read.wrong]
    if fault is Fault.CACHE:
        reads = [read for read in reads if read.source in (tiers or TIERS)]
    return [read for read in reads if not ranks or read.dp_rank in ranks]


def _exposed_since(found: Corruption, reads: Sequence[Read], first: float) -> float:
    """The start of the last run of correct reads, before the `first` wrong answer, that the fault
    would hardly have allowed. Without such a run, it may always have been there.
    """
    there = _where(reads, found.fault, found.tiers, found.dp_ranks, found.least_tokens)
    # The first wrong reads overstate the share, since they were picked for looking wrong.
    needed = math.log(_UNSEEN) / math.log1p(-min(found.share, USUAL_SHARE))
    correct = 0
    for read in reversed([read for read in there if read.at < first]):
        correct = 0 if read.wrong else correct + 1
        if correct >= needed:
            return read.at
    return -math.inf


def _least_share(reads: Sequence[Read]) -> float:
    """The lower end of an 80% confidence interval for the share of wrong reads."""
    places = [place for place, read in enumerate(reads) if read.wrong]
    return interval(len(places), places[-1] - places[0] + _EXTRA_READS, 0.8)[0] if places else 0.0


def _locate(
    reads: Sequence[Read],
    began_at: float,
    setting: Circumstances,
    violated: bool,
    before: Corruption | None,
) -> Corruption:
    """The tiers and ranks of `before` are kept, since its reads may have left the history."""
    wrong, counts = [read for read in reads if read.wrong], tally(reads)
    sources = {*(before.tiers if before else ()), *(r.source for r in wrong if not r.spoilt)}
    tiers = tuple(tier for tier in TIERS if tier in sources)
    seen = {read.dp_rank for read in wrong if read.dp_rank is not None}
    ranks = tuple(sorted(seen.union(before.dp_ranks if before else ())))
    if setting.routed and any(read.dp_rank is None for read in wrong):
        ranks = ()
    lengths = [read.turn_tokens for read in wrong]
    least_tokens = min([*lengths, before.least_tokens] if before else lengths)
    if before and len(wrong) < CONFIRMING_READS:
        return replace(before, tiers=tiers, dp_ranks=ranks, least_tokens=least_tokens)
    fault = _fault(wrong, counts, setting.paired)
    where = [counts.describe()]
    if fault is Fault.CACHE and tiers:
        elsewhere_too = counts.uncached_wrong or any(read.spoilt for read in wrong)
        every = "all " if len(tiers) == 1 and not elsewhere_too else ""
        where.append(f"{every}from the {_listed(tiers)} tier{'s' * (len(tiers) > 1)}")
    if ranks:
        where.append(f"on DP rank{'s' * (len(ranks) > 1)} {_listed(ranks)}")
    sentences = [", ".join(where) + "."]
    elsewhere = [read for read in reads if read.dp_rank not in (None, *ranks)]
    if ranks and elsewhere:
        sentences.append(f"On other ranks, 0 of {len(elsewhere)} reads were wrong.")
    if least_tokens:
        sentences.append(f"Only real turns went wrong, of {least_tokens:,} tokens or more.")
    elif counts.audits_wrong:
        sentences.append(f"Audits of real turns found {counts.audits_wrong} of them.")
    if counts.audits_wrong:
        sentences.append("Doubtful turns are audited first, so the true share may be lower.")
    if fault is Fault.TRANSFER:
        sentences.append("Prefill read the prompt rightly, and decode then gave a wrong answer.")
    if violated:
        sentences.append(_VIOLATION)
    share = max(_least_share(_where(reads, fault, tiers, ranks, least_tokens)), _NOISE_SHARE)
    exposed_since = before.exposed_since if before else began_at
    return Corruption(
        fault,
        " ".join(sentences),
        *(began_at, counts, tiers, ranks, share, least_tokens, exposed_since),
    )


def _fault(wrong: Sequence[Read], counts: ReadCounts, paired: bool) -> Fault:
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
