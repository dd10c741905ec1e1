"""Counts what the real incident cost, and puts each loss and each page down to a fault."""

from collections import Counter
from dataclasses import dataclass

from .file_agents import Turn

STALE, WEDGE, MODEL, NEITHER = "the stale cache", "the wedge", "the model", "neither fault"
FAULT_OF_PAGE = {"corruption": STALE, "leak_spike": STALE, "wedge": WEDGE}
CAUSES = {STALE: "cache", WEDGE: "ranks_out_of_step"}


@dataclass
class Run:
    turns: list[Turn]
    healthy: dict[int, Turn]
    """A healthy engine's answer to each turn whose answer was not as asked, by the turn's `id`."""
    stale_at: float
    desync_at: float
    served_at: float

    def blame(self, turn):
        """A turn that was open during the outage goes to the wedge, even if it read stale data."""
        healthy = self.healthy.get(id(turn))
        if healthy and healthy.is_lost and not healthy.error:
            return MODEL
        if turn.ended >= self.desync_at and turn.began <= self.served_at:
            return WEDGE
        if not turn.error and self.stale_at <= turn.ended < self.desync_at:
            return STALE
        return NEITHER

    def differing_calls(self):
        """Valid calls that a healthy engine does not make. If it gave an error, they all count."""
        return sum(
            len(t.usable - self.healthy[id(t)].usable) for t in self.turns if id(t) in self.healthy
        )


def report(run, arm):
    lost = Counter(run.blame(turn) for turn in run.turns if turn.is_lost)
    stale = sum(run.stale_at <= turn.ended < run.desync_at for turn in run.turns)
    yield f"Turns: {len(run.turns)}, of which {stale} ended between the two faults"
    for fault in WEDGE, STALE, MODEL, NEITHER:
        yield f"Turns lost to {fault}: {lost[fault]}"
    yield f"Wrong calls: {sum(turn.wrong_calls for turn in run.turns)}"
    yield f"Valid calls that differ from a healthy engine's: {run.differing_calls()}"
    errors = sum(bool(turn.error) for turn in run.healthy.values())
    yield f"Turns asked again of the healthy engine: {len(run.healthy)}, with {errors} errors"
    yield f"Longest turn: {max(turn.ended - turn.began for turn in run.turns):.0f} s"
    moments = {"restarts": arm.restarts, "loads": arm.loads, "all served": [run.served_at]}
    for name, times in moments.items():
        yield f"From the desync, {name}: {', '.join(f'{at - run.desync_at:.1f} s' for at in times)}"
    if arm.product:
        yield from _pages(run, arm)
        yield from _actions(arm.product)


def _pages(run, arm):
    began = {STALE: run.stale_at, WEDGE: run.desync_at}
    codes = {incident["id"]: incident["reason_code"] for incident in arm.product.incidents()}
    paged, named = {STALE: [], WEDGE: [], NEITHER: []}, {}
    for message in arm.pager.requests:
        page = message.json
        fault = FAULT_OF_PAGE.get(page["kind"], NEITHER)
        if fault == NEITHER or message.at < began[fault]:
            fault = NEITHER
        after = message.at - began.get(fault, run.stale_at)
        if page["status"] == "firing":
            paged[fault].append(f"{after:.1f} s")
        told = [page["reason_code"], *(codes[other] for other in page["related"])]
        if CAUSES.get(fault) in told:
            named.setdefault(fault, f"{after:.1f} s")
        yield f"  {after:.1f} s, {page['status']} {page['kind']}: {page['summary']}"
    for fault, times in paged.items():
        yield f"Pages for {fault}: {len(times)} {times}"
    for fault, cause in CAUSES.items():
        yield f"Time until a page names `{cause}`: {named.get(fault, 'never')}"


def _actions(product):
    names = "cancel_storms_total", "stream_continuations_total", "repairs_total", "remedy_outcome"
    for sample in product.samples():
        if sample.value and sample.name.endswith(names):
            yield f"  {sample.name} {sample.labels}: {sample.value:.0f}"
