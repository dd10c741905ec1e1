"""Writes the three Grafana dashboards: `python dashboards/generate.py [DIRECTORY]`."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueTextMode
from grafana_foundation_sdk.models.dashboard import Dashboard
from panels import (
    SERVICE_NAME,
    Panel,
    bars,
    board,
    count,
    current,
    graph,
    leading_to,
    number,
    timeline,
)
from queries import (
    BAD,
    PREFIX,
    level,
    of,
    of_watchdogs,
    quantiles,
    rate,
    recorded,
    share_of_turns,
    total,
)

from sglang_watchdog.recovery.outage import Phase
from sglang_watchdog.relay.metrics import CONCURRENCY_BANDS

ANY_IS_RED = [(0.5, "red")]
ANY_IS_ORANGE = [(0.5, "orange")]
BAD_SHARE = [(0.01, "orange"), (0.02, "red")]
VERDICT_COLOURS = {
    "clean": "green",
    "leak": "orange",
    "degenerate": "red",
    "broken_call": "purple",
    "swallowed": "yellow",
}


def bad_share(metric: str) -> str:
    return f"{rate(metric, BAD)} / {rate(metric)}"


def degradation() -> list[Panel]:
    return [
        graph(
            "Failed requests",
            "The share of recent generation requests that got a 5xx or were aborted. A confident "
            "rise opens a degraded incident.",
            {"": level("failed_ratio", how="max")},
            "percentunit",
        ),
        graph(
            "Slowdown",
            "The time between tokens, over this engine's own record at like load. 1 is usual, and "
            "far more opens a degraded incident.",
            {"": level("slowdown_ratio", how="max")},
            "suffix:x",
        ),
    ]


def bad_share_in_range(metric: str) -> str:
    return f"{total(metric, BAD)} / {total(metric)}"


def service_levels() -> list[Panel]:
    scope = " For each model, whichever engines are chosen. It needs the shipped rules."
    usable, serving = (
        "service:sglang_watchdog_usable_turns:rate2m",
        "service:sglang_watchdog_serving",
    )
    by_result = "service_result:sglang_watchdog_turns:rate2m"

    def share(title: str, description: str, part: str) -> Panel:
        query = share_of_turns(part, in_range=True)
        figure = number(title, description + scope, query, "percentunit", legend=SERVICE_NAME)
        return figure.decimals(2).span(6)

    return [
        share(
            "Usable before repair",
            "The share of turns that were inspected and clean, over the time range.",
            usable + '{repair="before"}',
        ),
        share(
            "Usable after repair",
            "The share that was clean or repaired. The objective is 99%.",
            usable + '{repair="after"}',
        ),
        share(
            "Turns not inspected",
            "These may have been usable, and are not counted as such.",
            by_result + '{result="uninspected"}',
        ),
        number(
            "Time without service",
            "In the time range, while no replica of a needed role could answer." + scope,
            f"15 * sum_over_time((1 - {serving})[$__range:15s])",
            "s",
            ANY_IS_ORANGE,
            SERVICE_NAME,
        ).span(6),
        graph(
            "Turns that were not usable as they came",
            "The share of each result but clean. Only bad and failed turns spend the budget."
            + scope,
            {SERVICE_NAME + ": {{result}}": share_of_turns(by_result + '{result!="clean"}')},
            "percentunit",
            colours={"repaired": "blue", "bad": "orange", "failed": "red"},
        ),
        graph(
            "Burn rate",
            "The last 30 minutes' unusable turns, and their time without service, over the budget "
            "of 1%. At 1 the budget just lasts." + scope,
            {SERVICE_NAME + ": {{sli}}": "service:sglang_watchdog_errors:ratio30m / 0.01"},
            "suffix:x",
        ),
    ]


def routers() -> list[Panel]:
    return [
        graph(
            "Engines behind each router",
            "Those that a router's watchdog has learned from it, by what their own watchdogs "
            "report. Empty without such a router.",
            {"{{role}}: {{state}}": level("members", by="role, state") + " > 0"},
            "short",
            stacked=True,
        ),
        graph(
            "Unwatched engines",
            "The router lists them, but their watchdog is absent, has another token or cannot be "
            "reached.",
            {"": level("members_unwatched")},
            "short",
        ),
    ]


def fleet() -> Dashboard:
    now = [
        count(
            "Engines serving",
            "Engines that are healthy, busy or suspect now.",
            level("engine_state", 'state=~"healthy|busy|suspect"'),
        ),
        count(
            "Engines out",
            "Engines that are wedged, down or starting now.",
            level("engine_state", 'state=~"wedged|down|starting"'),
            steps=ANY_IS_RED,
        ),
        count(
            "Open incidents",
            "Incidents that have not resolved yet.",
            level("open_incidents"),
            steps=ANY_IS_RED,
        ),
        number(
            "Worst bad share",
            "The replica whose inspected responses were least often clean, over the time range.",
            f"topk(1, {bad_share_in_range('responses_total')} >= 0)",
            "percentunit",
            BAD_SHARE,
        )
        .text_mode(BigValueTextMode.VALUE_AND_NAME)
        .no_value("no traffic"),
        count(
            "Recovery paused",
            "Engines that will not be restarted, because an operator paused recovery.",
            level("recovery_paused"),
            steps=ANY_IS_ORANGE,
        ),
        count(
            "Watchdogs unreachable",
            "Scrape targets of the job sglang-watchdog that are down. Their engines are missing "
            "from every other panel.",
            '1 - up{job="sglang-watchdog"}',
            steps=ANY_IS_RED,
        ),
    ]
    states = timeline(
        "Engine state",
        "The worst state of each engine in each step. A gap means that its watchdog was not "
        "scraped.",
        "engine_state",
    )
    answers = [
        graph(
            "Bad-response rate",
            "The share of inspected responses that were not clean.",
            {"": bad_share("responses_total")},
            "percentunit",
        ),
        graph(
            "Worse than its siblings",
            "A replica's share of bad responses over 15 minutes, less that of the other replicas "
            "of its model, for like requests. It needs the shipped Prometheus rules, and 100 "
            "responses on each side.",
            {"{{requests}}": recorded("replica:sglang_watchdog_bad_share_over_siblings:ratio15m")},
            "percentunit",
            signed=True,
        ),
    ]
    traffic = [
        *degradation(),
        graph(
            "Requests",
            "Finished client requests.",
            {"": rate("requests_total")},
            "reqps",
            width=24,
            stacked=True,
        ),
    ]
    incidents = [
        graph(
            "Open incidents by kind",
            "`sglang-watchdog incidents` lists them, and the runbook has a section for each kind.",
            {"{{kind}}": level("open_incidents", by="kind")},
            "short",
            stacked=True,
        ),
        bars(
            "Restarts",
            "Restarts that the watchdog made in the time range, whatever their outcome.",
            {"": total("restarts_total")},
            "short",
            [(0.5, "orange"), (2.5, "red")],
        ),
    ]
    description = "Which engines serve, which give bad responses, and which were restarted."
    rows = {
        "Now": [*now, leading_to("engine", states)],
        "Service levels": service_levels(),
        "Traffic": [
            *(leading_to("quality", panel) for panel in answers),
            *(leading_to("engine", panel) for panel in traffic),
        ],
        "Incidents": [leading_to("engine", panel) for panel in incidents],
        "Routers": routers(),
    }
    return board("Fleet", description, rows)


def engine() -> Dashboard:
    now = [
        current(
            "State",
            "The watchdog's judgement now.",
            "{{state}}",
            level("engine_state", by="state", how="max") + " == 1",
        ),
        current(
            "Reason",
            "Why it is in that state. `sglang-watchdog status` gives the whole sentence.",
            "{{reason}}",
            level("engine_reason", by="reason", how="max") + " == 1",
        ),
        number(
            "Without progress",
            "How long progress has been due and has not come.",
            level("seconds_without_progress", how="max"),
            "s",
            [(3, "orange"), (20, "red")],
        ),
        number("In flight", "Generation requests open at the engine.", level("requests_in_flight")),
        number(
            "Held",
            "Generation requests that wait in the relay.",
            level("held_requests"),
            steps=ANY_IS_ORANGE,
        ),
        number(
            "Restarts in the window",
            "Automatic restarts that count against the budget, by default 3 an hour.",
            level("restarts_in_window", how="max"),
            steps=[(1, "orange"), (3, "red")],
        ),
    ]
    rank = "DP{{dp_rank}}"
    progress = [
        timeline(
            "State of each rank",
            "The worst state of each data-parallel rank in each step.",
            "rank_state",
            by="dp_rank",
            legend=rank,
        ),
        graph(
            "Time without progress",
            "How long each rank's progress has been due. One line that climbs alone is a partial "
            "wedge.",
            {rank: level("rank_seconds_without_progress", by="dp_rank", how="max")},
            "s",
        ),
        graph(
            "Heartbeat age",
            "Time since each rank's scheduler last wrote its load. It also ages in a long, healthy "
            "step. Empty for an engine without /v1/loads.",
            {rank: level("rank_heartbeat_age_seconds", by="dp_rank", how="max")},
            "s",
        ),
        graph(
            "Canaries",
            "The watchdog's own one-token requests. It sends them only after silence.",
            {"{{outcome}}": "60 * " + rate("canaries_total", by="outcome")},
            "opm",
            stacked=True,
            colours={"ok": "green", "failed": "red", "lost": "orange"},
        ),
        graph(
            "Canary duration",
            "How long canaries took, queueing included.",
            quantiles("canary_duration_seconds"),
            "s",
        ),
    ]
    clients = [
        *degradation(),
        graph(
            "Time to first token",
            "For streamed requests, as the client sees it: holding is included.",
            quantiles("time_to_first_token_seconds"),
            "s",
        ),
        graph(
            "Gap between tokens",
            "Time between two pieces of one streamed answer.",
            quantiles("token_gap_seconds"),
            "s",
        ),
        graph(
            "Requests by outcome",
            "Finished client requests.",
            {"{{outcome}}": rate("requests_total", by="outcome")},
            "reqps",
            width=8,
            stacked=True,
            colours={"ok": "green", "failed": "red", "engine_error": "dark-orange"},
        ),
        graph(
            "Open and held requests",
            "Requests at the engine, and those that the relay holds until it is back.",
            {"at the engine": level("requests_in_flight"), "held": level("held_requests")},
            "short",
            width=8,
            stacked=True,
            colours={"at the engine": "blue", "held": "orange"},
        ),
        graph(
            "Cancellations",
            "Clients that hung up. Many at once, a storm, can trigger a wedge.",
            {
                "cancellations": "60 * " + rate("cancellations_total"),
                "storms": "60 * " + rate("cancel_storms_total"),
            },
            "opm",
            width=8,
            colours={"storms": "red"},
        ),
    ]
    outages = [
        bars(
            "Streams that were cut",
            "Streams that the engine lost after some output: continued, or why not.",
            {"{{outcome}}": total("stream_continuations_total", by="outcome") + " > 0"},
            "short",
        ),
        bars(
            "Requests moved to the fallback",
            "By where they were: new, held in the relay, or open at the engine.",
            {"{{request}}": total("moved_requests_total", by="request") + " > 0"},
            "short",
        ),
        bars(
            "The last outage",
            "The time from the last token to the next, by phase. If most of it is loading, "
            "`sglang-watchdog doctor` says whether SGLang's weight cache would help.",
            {phase: level("last_outage_seconds", of(phase=phase), how="max") for phase in Phase},
            "s",
        ),
        bars(
            "Time in outages",
            "The same phases, summed over the outages that ended in the time range.",
            {phase: total("outage_seconds_total", of(phase=phase)) for phase in Phase},
            "s",
        ),
    ]
    lag = f"rate({PREFIX}event_loop_lag_seconds_bucket[$__rate_interval])"
    cpu = f"rate({PREFIX}process_cpu_seconds_total[$__rate_interval])"
    watchdog = [
        graph(
            "Event loop lag",
            "The 99th percentile of the delay in the loop that carries every token.",
            {"{{instance}}": of_watchdogs(f"histogram_quantile(0.99, {lag})")},
            "s",
            width=8,
        ),
        graph(
            "CPU",
            "The share of one core. The relay cannot use more than one.",
            {"{{instance}}": of_watchdogs(cpu)},
            "percentunit",
            width=8,
        ),
        graph(
            "Memory",
            "Resident memory. It grows with the request bodies that are kept or held.",
            {"{{instance}}": of_watchdogs(f"{PREFIX}process_resident_memory_bytes")},
            "bytes",
            width=8,
        ),
    ]
    rows = {
        "Now": now,
        "Progress": progress,
        "Clients": clients,
        "Outages": outages,
        "The watchdog itself": watchdog,
    }
    description = "One engine's progress, rank by rank, and what its clients see."
    return board("Engine", description, rows)


def quality() -> Dashboard:
    in_range = [
        number("Inspected", "Responses that got a verdict.", total("responses_total")),
        number(
            "Bad",
            "The share that was not clean, by what the engine first produced.",
            bad_share_in_range("responses_total"),
            "percentunit",
            BAD_SHARE,
        ),
        number(
            "Bad, with tools",
            "The same for requests that declare tools, which plain chat cannot dilute.",
            bad_share_in_range("tool_responses_total"),
            "percentunit",
            BAD_SHARE,
        ),
        number(
            "Spikes",
            "Leak spikes that opened.",
            total("incidents_total", of(kind="leak_spike")),
            steps=ANY_IS_RED,
        ),
        number(
            "Repair would save",
            "In observe mode, bad turns that repair mode would have saved.",
            total("repairable_responses_total"),
        ),
        number(
            "Not inspected",
            "Generation responses that got no verdict.",
            total("responses_not_inspected_total"),
        ),
    ]
    banded = "responses_by_concurrency_total"
    by_band = {
        band: f"{total(banded, of(concurrency=band, quality='bad'))}"
        f" / {total(banded, of(concurrency=band))}"
        for band in CONCURRENCY_BANDS
    }
    found = total("findings_total", by="verdict, cause")
    verdicts = [
        graph(
            "Responses by verdict",
            "Each inspected response, once, by what the engine first produced.",
            {"{{verdict}}": rate("responses_total", by="verdict")},
            "reqps",
            stacked=True,
            colours=VERDICT_COLOURS,
        ),
        bars(
            "Causes",
            "Responses with each finding in the time range. One response can have several.",
            {"{{verdict}}: {{cause}}": f"sort_desc({found} > 0)"},
            "short",
        ).no_value("none"),
        graph(
            "Bad-response rate",
            "The share of inspected responses that were not clean.",
            {
                "all requests": bad_share("responses_total"),
                "with tools": bad_share("tool_responses_total"),
            },
            "percentunit",
        ),
        bars(
            "Bad rate against concurrency",
            "The bad share by how many requests the engine had open. A rate that rises with load "
            "points to a race in the engine, not to the model or the parser.",
            by_band,
            "percentunit",
            BAD_SHARE,
        ),
    ]
    repairs = [
        graph(
            "Repairs",
            "What repair mode tried, and how it ended. Zero in observe mode.",
            {"{{action}}: {{outcome}}": "60 * " + rate("repairs_total", by="action, outcome")},
            "opm",
            stacked=True,
        ),
        graph(
            "Responses not inspected",
            "Responses that passed without a verdict. The runbook explains each reason.",
            {"{{reason}}": rate("responses_not_inspected_total", by="reason")},
            "reqps",
            stacked=True,
        ),
    ]
    reads = "integrity_reads_total"
    probes = [
        graph(
            "Wrong reads",
            "Probes and audits that were computed wrongly, by where their prefix came from. "
            "A confirmed fault opens a corruption incident.",
            {"{{source}}": "60 * " + rate(reads, of(outcome="wrong"), by="source")},
            "opm",
            stacked=True,
        ),
        graph(
            "All reads",
            "A tier without reads is not checked. Reads that missed the cache, or are unbypassed, "
            "prove nothing about it.",
            {"{{source}}": "60 * " + rate(reads, by="source")},
            "opm",
            stacked=True,
        ),
        graph(
            "Audits",
            "Real turns that were scored again. Cache and decode are the engine's faults.",
            {"{{outcome}}": "60 * " + rate("audits_total", by="outcome")},
            "opm",
            stacked=True,
        ),
        graph(
            "Turns not audited",
            "Turns that were picked for an audit and cannot have one, such as those with images.",
            {"{{reason}}": "60 * " + rate("turns_not_audited_total", by="reason")},
            "opm",
            stacked=True,
        ),
    ]
    rows = {
        "In the time range": in_range,
        "Verdicts": verdicts,
        "Probes and audits": probes,
        "Repair and coverage": repairs,
    }
    return board(
        "Output quality", "How responses go bad, under what load, and what is saved.", rows
    )


def without_placement(fields: dict[str, object]) -> dict[str, object]:
    """The SDK gives every link one, and newer Grafana then hides the link."""
    return {name: value for name, value in fields.items() if value != "inControlsMenu"}


def main() -> None:
    directory = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for build in (fleet, engine, quality):
        document = json.loads(JSONEncoder().encode(build()), object_hook=without_placement)
        text = json.dumps(document, sort_keys=True, indent=2)
        (directory / f"{build.__name__}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
