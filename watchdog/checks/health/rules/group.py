"""What the samples show about one group: the processes that a DP rank's progress depends on."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ....engine.layout import dp_rank_of, ranks_among
from ....engine.sites import CallSite
from ..facts import Facts
from ..samples import SAMPLES_FOR_PROOF, Span, UsageSample
from .activity import STILL, Activity, Observation
from .gpu_work import GpuState

_MAX_SITES_NAMED = 6
_NUMBERED = re.compile(r"(.*?)(\d+)")
_ALWAYS_SPINS = "data_parallel_controller"
_NO_SIGN_OF_WORK = STILL | {Activity.UNKNOWN}


class Seen(NamedTuple):
    """Some activity of a group, and the processes that showed it last."""

    names: list[str]
    span: Span


class Group:
    """`dp_rank` None means the whole engine. Only samples that began after `since` are used."""

    def __init__(self, facts: Facts, dp_rank: int | None, since: float) -> None:
        self._facts, self._dp_rank, self._since = facts, dp_rank, since
        self._samples = [sample for sample in facts.samples.latest if sample.began >= since]

    def holds(self, name: str) -> bool:
        # A process of a DP rank that the engine does not report could hold up any of them.
        if self._dp_rank is None or self._facts.dp_ranks_tied:
            return True
        return (own := dp_rank_of(name)) == self._dp_rank or own not in self._facts.ranks

    def _ranks_in(self, sample: UsageSample) -> dict[str, Observation]:
        return {name: sample.seen[name] for name in ranks_among(sample.seen) if self.holds(name)}

    @property
    def ranks(self) -> dict[str, Observation]:
        """What each rank did in the latest sample."""
        return self._ranks_in(self._samples[-1]) if self._samples else {}

    @property
    def is_seen(self) -> bool:
        return any(sample.complete and self._ranks_in(sample) for sample in self._samples)

    @property
    def gpus_are_read(self) -> bool:
        """Whether a recent sample shows, for the GPU of every rank, whether it works."""
        return any(
            sample.has_all_ranks
            and ranks
            and all(seen.gpu is not GpuState.UNKNOWN for seen in ranks)
            for sample in self._samples
            for ranks in [self._ranks_in(sample).values()]
        )

    def last(self, activity: Activity) -> Seen | None:
        spans = {
            name: span
            for (name, each), span in self._facts.samples.spans.items()
            if each is activity and self.holds(name) and span.until > self._since
        }
        if not spans:
            return None
        until = max(span.until for span in spans.values())
        began = min(span.began for span in spans.values())
        return Seen([name for name in spans if spans[name].until == until], Span(began, until))

    def _steady_ranks(self) -> list[Observation]:
        """Every rank's observations in the latest samples, or none unless they are enough."""
        samples = self._samples
        if len(samples) < SAMPLES_FOR_PROOF or not all(sample.complete for sample in samples):
            return []
        return [seen for sample in samples for seen in self._ranks_in(sample).values()]

    @property
    def is_out_of_step(self) -> bool:
        """Whether every rank has slept, without waking, in a collective that others are not in."""
        observations = self._steady_ranks()
        if not all(seen.slept and seen.site and seen.site.in_collective for seen in observations):
            return False
        return len({seen.site for seen in observations}) > 1

    def still_since(self) -> float | None:
        """Since when nobody has worked, or None unless every rank is seen to stand still now."""
        observations, samples = self._steady_ranks(), self._facts.samples
        if not observations or not all(seen.is_still for seen in observations):
            return None
        ranks = self.ranks
        ends = [
            span.until
            for (name, activity), span in samples.spans.items()
            if activity not in _NO_SIGN_OF_WORK and self.holds(name) and name != _ALWAYS_SPINS
            # Ranks may sleep while the front end prepares a request. It wakes for every probe, so
            # only more than that counts there.
            if name in ranks or activity is not Activity.AWAKE
        ]
        return max([samples.watched_since, *ends])

    def whereabouts(self, verdict: str = "") -> str:
        """Sentences to add to a summary, if any stack was read. `verdict` ends the first."""
        places = self._places()
        return f" {places}{verdict}. {self._odd_rank()}".rstrip() if places else ""

    def _places(self) -> str:
        """Where the ranks are, the odd ones first."""
        alike: dict[tuple[CallSite, str], list[str]] = defaultdict(list)
        for name, seen in self.ranks.items():
            if seen.site:
                verb = "wait" if seen.slept or seen.activity in _NO_SIGN_OF_WORK else "run"
                alike[seen.site, verb].append(name)
        places = sorted(alike, key=lambda place: len(alike[place]))
        labels = _labels([site for site, _ in places])
        phrases = [
            f"{self._facts.placed(alike[site, verb], name_ranks)} "
            f"{verb}{'s' * (len(alike[site, verb]) == 1)} in {labels[site]}"
            for site, verb in places[:_MAX_SITES_NAMED]
        ]
        return " while ".join(phrases)

    def _odd_rank(self) -> str:
        """A sentence, if exactly one rank is at a site of its own or is the only one that runs."""
        ranks = self.ranks
        sites: dict[str, object] = {name: seen.site for name, seen in ranks.items()}
        stillness: dict[str, object] = {name: s.activity in STILL for name, s in ranks.items()}
        for trait in (sites, stillness):
            counts = Counter(trait.values())
            alone = [name for name in trait if counts[trait[name]] == 1]
            if len(alone) == 1 and len(ranks) > 2:
                odd = self._facts.placed(alone, name_ranks)
                return f"The odd rank is {odd}, which is {ranks[alone[0]].activity}."
        return ""


def _labels(sites: list[CallSite]) -> dict[CallSite, str]:
    """Each site's name. Where two would read alike, the function that tells them apart is added."""
    labels = {}
    for site in sites:
        twins = [other for other in sites if other.name == site.name and other != site]
        own = [f for f in site.functions if not any(f in twin.functions for twin in twins)]
        labels[site] = f"{site.name} under {own[0]}" if twins and own else site.name
    return labels


def name_ranks(names: Iterable[str]) -> str:
    """Shorten process names to a list such as `TP0, TP2-TP7`."""
    runs: list[tuple[str, int, int]] = []
    plain = []
    short = (re.sub(r"^(?:scheduler|Worker)_|_EP\d+$", "", name) for name in names)
    for name in sorted(short, key=lambda name: (len(name), name)):
        if not (numbered := _NUMBERED.fullmatch(name)):
            plain.append(name)
            continue
        prefix, number = numbered[1], int(numbered[2])
        if runs and runs[-1][0] == prefix and runs[-1][2] == number - 1:
            runs[-1] = prefix, runs[-1][1], number
        else:
            runs.append((prefix, number, number))
    spans = [f"{p}{first}" if first == last else f"{p}{first}-{p}{last}" for p, first, last in runs]
    return ", ".join(plain + spans)
