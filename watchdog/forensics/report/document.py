"""Assembles the bug report for an incident or a capture from its sections."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from ...common.errors import UserError
from ...inspection.advice import Known
from ...store.reader import Selection, Store
from ...store.records import Capture, CaptureSummary, Epoch, Incident, IncidentKind
from ...store.retention import MAX_INCIDENTS
from ..compare.folding import fold
from ..compare.periods import describe
from ..compare.queries import break_down_epoch
from ..doctor.flag_checks import Check, Level, Setup, check_flags, corruption_risks, hang_risks
from ..prompts import PromptGone, with_request
from . import bad_response, corruption, degraded, flags, outage
from .markdown import bullets, code, plain, section, table

_MAX_RELATED = 3


@dataclass(frozen=True, slots=True)
class BugReport:
    id: str
    title: str
    markdown: str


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
    if incident and incident.kind.is_outage:
        title, sections = _about_an_outage(store, incident)
    elif incident and incident.kind is IncidentKind.CORRUPTION:
        title, sections = _about_a_corruption(store, incident)
    elif incident and incident.kind is IncidentKind.DEGRADED:
        title, sections = _about_a_degradation(store, incident)
    else:
        title, sections = _about_responses(store, incident, capture, prompts)
    subject = incident or capture
    assert subject
    name = subject.id
    footer = f"Written by sglang-watchdog from {code(name)}. Times are UTC. {holds}"
    if not incident and (more := len(store.captures_for(given)) - 1) > 0:
        footer += f" The id has {more} more; `sglang-watchdog captures ID` lists its captures."
    blocks = [f"# {plain(title)}", *filter(None, sections), "---", footer]
    return BugReport(name, title, "\n\n".join(blocks) + "\n")


def _about_an_outage(store: Store, incident: Incident) -> tuple[str, list[str]]:
    epoch = store.epoch_at(incident.engine, incident.opened_at)
    evidence = store.evidence(incident)
    risks = flags.advice(epoch, hang_risks) if incident.kind is IncidentKind.WEDGE else []
    return outage.title(incident, evidence), [
        section("Summary", _incident_summary(incident)),
        _timeline(incident),
        *outage.findings(evidence),
        _engine(store, epoch),
        section("Likely cause", outage.likely_cause(incident, evidence)),
        section("What to try", bullets([*outage.steps(incident), *risks])),
        section("Workaround", outage.WORKAROUND),
    ]


def _about_a_corruption(store: Store, incident: Incident) -> tuple[str, list[str]]:
    epoch = store.epoch_at(incident.engine, incident.opened_at)
    suspects = flags.advice(epoch, partial(corruption.suspects, incident))
    return corruption.title(incident), [
        section("Summary", _incident_summary(incident), *_related(store, incident)),
        corruption.where(incident),
        corruption.in_force(incident),
        _timeline(incident),
        _engine(store, epoch),
        section("Likely cause", corruption.likely_cause(incident)),
        section("What to try", bullets(corruption.steps(incident, suspects))),
        section("Workaround", corruption.workaround(incident)),
    ]


def _about_a_degradation(store: Store, incident: Incident) -> tuple[str, list[str]]:
    return degraded.title(incident), [
        section("Summary", _incident_summary(incident)),
        degraded.figures(incident),
        _timeline(incident),
        _engine(store, store.epoch_at(incident.engine, incident.opened_at)),
        *degraded.advice(incident),
    ]


def _related(store: Store, incident: Incident) -> list[str]:
    """The latest incidents of the other kind that share its page."""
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


def _about_responses(
    store: Store, incident: Incident | None, capture: Capture | None, prompts: bool
) -> tuple[str, list[str]]:
    if capture is None:
        assert incident is not None
        return "A spike of bad responses", [
            section("Summary", _incident_summary(incident), "None of its captures is left."),
            _timeline(incident),
            _engine(store, store.epoch_at(incident.engine, incident.opened_at)),
        ]
    row = capture.response
    epoch = store.epoch_at(row.engine, row.at)
    risks = [] if row.verdict == "broken_call" else flags.advice(epoch, corruption_risks)
    rate = pattern = ""
    known, faults = _known(store, incident, capture, epoch), flags.advice(epoch, _faults)
    if epoch is not None:
        traffic = break_down_epoch(store, epoch)
        if traffic.overall.total > 1:
            rate = f"With this configuration, {traffic.overall} of responses were bad."
            if not faults:  # A flag that is known to be wrong is not cleared by clean responses.
                known = replace(known, clean_share=1 - traffic.overall.share)
        if traffic.path:
            pattern = f"Live traffic shows a pattern. {plain(traffic.sentence)}"
            known = replace(known, suspect=traffic.suspect)
    if known.suspect and not pattern and incident:
        pattern = f"The spike shows a pattern. {plain(incident.diagnosis)}"
    summary = f"At {_time(row.at)}, {bad_response.summary(capture)} {rate}".strip()
    steps = [*faults, *bad_response.steps(capture), *risks]
    about = [_incident_summary(incident), *_related(store, incident)] if incident else []
    return bad_response.title(capture), [
        section("Summary", *about, summary),
        *bad_response.findings(capture),
        _engine(store, epoch),
        section("Likely cause", pattern, bad_response.likely_cause(capture, known)),
        section("What to try", bullets(steps)),
        section("Workaround", bad_response.workaround(capture)),
        _timeline(incident) if incident else "",
        bad_response.request(capture) if prompts else "",
    ]


def _time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S")


def _incident_summary(incident: Incident) -> str:
    text = f"{plain(incident.summary)}\n\nIt began at {_time(incident.began_at)} "
    if incident.resolved_at is None:
        return text + "and has not ended."
    lasted = incident.resolved_at - incident.began_at
    return f"{text}and lasted {lasted:,.0f} s. {plain(incident.resolution or '')}".strip()


def _timeline(incident: Incident) -> str:
    rows = [
        (_time(event.at), f"{event.at - incident.began_at:+,.1f} s", plain(event.text))
        for event in incident.timeline
        if event.kind != "page"
    ]
    return section("Timeline", table(("Time", "Since it began", "Event"), rows) if rows else "")


def _engine(store: Store, epoch: Epoch | None) -> str:
    if epoch and epoch.behind:
        until_then = [each for each in store.epochs(epoch.engine) if each.id <= epoch.id]
        served = {count.key for count in store.counts(Selection(epoch.engine))}
        epoch = fold(until_then, served)[-1]
    changed = ""
    if epoch and (epoch.changes or epoch.note):
        changed = f"Last change, at {_time(epoch.began_at)}: {plain(describe(epoch))}"
    return flags.versions_and_flags(epoch, changed)


def _faults(setup: Setup) -> Iterable[Check]:
    return [check for check in check_flags(setup) if check.level is Level.ERROR]
