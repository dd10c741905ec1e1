"""Assembles the bug report for an incident or a capture from its sections."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ...common.errors import UserError
from ...inspection.advice import Known
from ...store.reader import Selection, Store
from ...store.records import Capture, CaptureSummary, Epoch, Incident, IncidentKind
from ...store.retention import MAX_INCIDENTS
from ..compare.folding import fold
from ..compare.periods import describe
from ..compare.queries import break_down_epoch
from ..doctor.flag_checks import flag_errors
from ..prompts import PromptGone, with_request
from . import bad_response, corruption, degraded, flags, outage
from .markdown import code, plain, section, table

_MAX_RELATED = 3


@dataclass(frozen=True, slots=True)
class BugReport:
    id: str
    title: str
    markdown: str
    flags: tuple[Mapping[str, Any], ...] = ()
    """All those of each engine. The text leaves out the ones that are off."""


def find(store: Store, given: str) -> tuple[Incident | None, Capture | None]:
    """Look up an id. A leak spike comes with a capture if one is left, preferably of its cause."""
    if capture := store.capture(given):
        return None, capture
    incident = store.incident(given)
    if incident is None:
        if capture := _first_kept(store, store.captures_for(given)):
            return None, capture
        raise UserError(
            f"no incident or capture has the id {given!r}; `sglang-watchdog incidents` lists "
            "them. Only a response that was judged bad is captured, and captures expire"
        )
    if incident.kind is not IncidentKind.LEAK_SPIKE:
        return incident, None
    return incident, _first_kept(store, store.captures_of(incident))


def _first_kept(store: Store, found: Iterable[CaptureSummary]) -> Capture | None:
    return next(filter(None, (store.capture(summary.id) for summary in found)), None)


def write_report(store: Store, given: str, *, prompts: bool = False) -> BugReport:
    incident, capture = find(store, given)
    holds = "Prompts are left out."
    if prompts and capture:
        try:
            capture, holds = with_request(store, incident, capture), "It holds the prompts."
        except PromptGone as error:
            holds = f"Prompts are left out, since {plain(str(error))}."
    if capture:
        title, sections = _about_a_response(store, incident, capture, prompts)
        epoch = store.epoch_at(capture.response.engine, capture.response.at)
    else:
        assert incident
        title, sections = _about_an_incident(store, incident)
        epoch = store.epoch_at(incident.engine, incident.opened_at)
    subject = incident or capture
    assert subject
    name = subject.id
    footer = f"Written by sglang-watchdog from {code(name)}. Times are UTC. {holds}"
    if not incident and (more := len(store.captures_for(given)) - 1) > 0:
        footer += f" The id has {more} more; `sglang-watchdog captures ID` lists its captures."
    blocks = [f"# {plain(title)}", *filter(None, sections), "---", footer]
    return BugReport(name, title, "\n\n".join(blocks) + "\n", flags.arguments(epoch))


def _about_an_incident(store: Store, incident: Incident) -> tuple[str, list[str]]:
    epoch = store.epoch_at(incident.engine, incident.opened_at)
    summary = section("Summary", *_summary(store, incident))
    timeline, engine = _timeline(incident), _engine(store, epoch)
    match incident.kind:
        case IncidentKind.LEAK_SPIKE:
            gone = "None of its captures is left."
            return "A spike of bad responses", [summary, gone, timeline, engine]
        case IncidentKind.CORRUPTION:
            found, advice = corruption.findings(incident), corruption.advice(incident, epoch)
        case IncidentKind.DEGRADED:
            found, advice = degraded.findings(incident), degraded.advice(incident)
        case _:
            evidence = store.evidence(incident)
            found, advice = outage.findings(evidence), outage.advice(incident, evidence, epoch)
    return advice.title, [summary, timeline, *found, engine, *advice.sections()]


def _related(store: Store, incident: Incident) -> list[str]:
    """The latest incidents of other kinds that share its page."""
    others = (e for e in store.incidents(MAX_INCIDENTS) if e.fault_id == incident.fault_id)
    found = [each for each in others if each.kind is not incident.kind][:_MAX_RELATED]
    return [f"{code(each.id)} is the same fault. {plain(each.summary)}" for each in found]


def _known(store: Store, incident: Incident | None, capture: Capture, epoch: Epoch | None) -> Known:
    """What is known besides the response and the traffic around it."""
    row, arguments = capture.response, flags.arguments(epoch)
    engines = {row.engine, *(epoch.behind if epoch else ())}
    during = [
        each
        for each in store.incidents(MAX_INCIDENTS)
        if each.engine in engines and each.began_at <= row.at <= (each.resolved_at or row.at)
    ]
    corrupt = any(each.kind is IncidentKind.CORRUPTION for each in during)
    spike = incident or next((e for e in during if e.kind is IncidentKind.LEAK_SPIKE), None)
    calls = spike.figures.get("parsed_calls") if spike else None
    return Known(
        arguments,
        parsed_calls=None if calls is None else int(calls),
        suspect=incident.suspect if incident else "",
        corrupt=corrupt or bool(spike and _related(store, spike)),
    )


def _about_a_response(
    store: Store, incident: Incident | None, capture: Capture, prompts: bool
) -> tuple[str, list[str]]:
    row = capture.response
    epoch = store.epoch_at(row.engine, row.at)
    rate = pattern = ""
    known = _known(store, incident, capture, epoch)
    if epoch is not None:
        traffic = break_down_epoch(store, epoch)
        if traffic.overall.total > 1:
            rate = f"With this configuration, {traffic.overall} of responses were bad."
            # A flag that is known to be wrong is not cleared by clean responses.
            if not flags.flag_advice(epoch, flag_errors):
                known = replace(known, clean_share=1 - traffic.overall.share)
        if traffic.path:
            pattern = f"Live traffic shows a pattern. {plain(traffic.sentence)}"
            known = replace(known, suspect=traffic.suspect)
    if known.suspect and not pattern and incident:
        pattern = f"The spike shows a pattern. {plain(incident.diagnosis)}"
    summary = f"At {_time(row.at)}, {bad_response.summary(capture)} {rate}".strip()
    advice = bad_response.advice(capture, known, pattern, epoch)
    return advice.title, [
        section("Summary", *(_summary(store, incident) if incident else ()), summary),
        *bad_response.findings(capture),
        _engine(store, epoch),
        *advice.sections(),
        _timeline(incident) if incident else "",
        bad_response.request(capture) if prompts else "",
    ]


def _time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S")


def _summary(store: Store, incident: Incident) -> list[str]:
    end = "has not ended."
    if incident.resolved_at is not None:
        lasted = incident.resolved_at - incident.began_at
        end = f"lasted {lasted:,.0f} s. {plain(incident.resolution or '')}".strip()
    when = f"It began at {_time(incident.began_at)} and {end}"
    return [plain(incident.summary), when, *_related(store, incident)]


def _timeline(incident: Incident) -> str:
    rows = [
        (_time(event.at), f"{event.at - incident.began_at:+,.1f} s", plain(event.text))
        for event in incident.timeline
        if event.kind != "page"
    ]
    return section("Timeline", table(("Time", "Since it began", "Event"), rows))


def _engine(store: Store, epoch: Epoch | None) -> str:
    if epoch and epoch.behind:
        until_then = [each for each in store.epochs(epoch.engine) if each.id <= epoch.id]
        epoch = fold(until_then, store.counts(Selection(epoch.engine)))[-1]
    changed = ""
    if epoch and (epoch.changes or epoch.note):
        changed = f"Last change, at {_time(epoch.began_at)}: {plain(describe(epoch))}"
    return flags.versions_and_flags(epoch, changed)
