"""What the admin API says of the store's incidents, epochs and captures. Every call blocks."""

from itertools import groupby, islice
from typing import Any

from ...common.errors import UserError
from ...forensics.affected import affected_by
from ...forensics.compare.folding import fold
from ...forensics.compare.periods import describe
from ...forensics.compare.queries import BY_CHOICES, choose_engine
from ...forensics.rates import pooled
from ...forensics.report import bad_response
from ...incidents.ledger import Ledger
from ...inspection.markup.scanner import markup_spans
from ...paging.page import next_step
from ...store.reader import Selection, Store
from ...store.records import Incident

MAX_EPOCHS = 100
_CAPTURES_OF_INCIDENT = 10
_RESPONSES_OF_CLIENT = 200


def incident(store: Store, incident_id: str) -> Incident:
    if (found := store.incident(incident_id)) is None:
        raise UserError("no incident has that id; old ones expire")
    return found


def evidence(store: Store, incident_id: str, ledger: Ledger) -> dict[str, Any]:
    """What the store has from the time of an incident, without any text of a model or a log."""
    found = incident(store, incident_id)
    during = Selection(found.engine, found.began_at, found.resolved_at)
    rate = pooled(store.counts(during).values())
    samples = [
        {"at": each.at, "stacks": each.details.get("evidence", {}).get("stacks", [])}
        for each in store.evidence(found)
    ]
    # Evidence that is saved twice in a moment holds the same reading of the stacks.
    distinct = (next(alike) for _, alike in groupby(samples, lambda sample: sample["stacks"]))
    return {
        "next_step": next_step(found, ledger.state_dir, ledger.admin),
        "bad": rate.bad,
        "responses": rate.total,
        "captures": store.captures_of(found, _CAPTURES_OF_INCIDENT),
        "capture_count": sum(store.capture_counts(during).values()),
        "samples": [sample for sample in distinct if sample["stacks"]],
    }


def affected(store: Store, incident_id: str) -> dict[str, Any]:
    return affected_by(store, incident(store, incident_id)).to_json()


def exposed_responses(store: Store, incident_id: str, client: str) -> dict[str, Any]:
    """The first of one client's. Clients choose their ids, so these are private."""
    every = affected_by(store, incident(store, incident_id)).responses(store)
    own = (each for each in every if each["client"] == client)
    return {"responses": list(islice(own, _RESPONSES_OF_CLIENT))}


def epochs(store: Store, engine: str) -> dict[str, Any]:
    """The newest epochs that have responses, and the current one, oldest first."""
    name = choose_engine(store, engine)
    totals = {epoch: rate.total for epoch, rate in store.counts(Selection(name)).items()}
    listed = [
        {"id": e.id, "began_at": e.began_at, "change": describe(e), "total": totals.get(e.id, 0)}
        for e in fold(store.epochs(name), totals)
    ]
    kept = [each for each in listed[:-1] if each["total"]] + listed[-1:]
    return {"engine": name, "epochs": kept[-MAX_EPOCHS:], "by": BY_CHOICES}


def captures(store: Store, where: Selection, limit: int) -> dict[str, Any]:
    """One page. `older` is the next page's `until`, which newer captures do not move."""
    found = store.captures(where, limit + 1)
    return {
        "captures": found[:limit],
        "older": found[limit].at if len(found) > limit else None,
        "total": sum(store.capture_counts(where).values()),
        "verdicts": store.capture_counts(Selection(where.engine), "verdict"),
        "causes": store.capture_counts(Selection(where.engine, verdict=where.verdict)),
    }


def captures_for(store: Store, reference: str) -> dict[str, Any]:
    found = store.captures_for(reference)
    return {"captures": found, "older": None, "total": len(found), "verdicts": {}, "causes": {}}


def capture(store: Store, capture_id: str) -> dict[str, Any]:
    """The capture without its prompts, and each text cut into pieces that a page can colour."""
    found = store.capture(capture_id)
    if found is None:
        raise UserError("no capture has that id; captures expire")
    texts = []
    for label, text, findings in bad_response.output_fields(found):
        degenerate_from = min(
            (f.offset for f in findings if f.verdict == "degenerate"), default=len(text)
        )
        spans = [
            (start, min(end, degenerate_from))
            for start, end in markup_spans(text)
            if start < degenerate_from
        ]
        pieces, position = [], 0
        for start, end in spans:
            pieces += [("text", text[position:start]), ("markup", text[start:end])]
            position = end
        pieces += [("text", text[position:degenerate_from]), ("decay", text[degenerate_from:])]
        texts.append({"label": label, "pieces": [{"kind": k, "text": t} for k, t in pieces if t]})
    fields = {
        name: getattr(found, name)
        for name in (
            "id",
            "findings",
            "sampling",
            "load",
            "references",
            "has_text",
            "history_leaked",
            "held",
            "tools",
            "shape",
        )
    }
    fields["has_request"] = found.request is not None
    return fields | {"response": found.response._asdict(), "texts": texts}
