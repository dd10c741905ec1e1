"""The parts of a report that describe wrong data which probes or audits have found."""

from collections.abc import Iterator
from functools import partial

from ...checks.cache.reads import Fault
from ...store.records import Epoch, Incident
from ..doctor.flag_checks import Check, Level, Setup
from .advice import ReportAdvice
from .flags import flag_advice
from .markdown import bullets, code, plain, section, table

_ADVICE = {
    Fault.CACHE: ReportAdvice(
        "The prefix cache returns wrong data",
        "A prompt was computed wrongly when its prefix came from the cache. "
        "The fault lies in how KV data is stored, moved or found again. The parser and the chat "
        "template have no part in it.",
        [
            "Stop the damage with `sglang-watchdog remedy bypass_cache`.",
            "Discard the spoilt entries with `sglang-watchdog remedy flush_cache`, which waits for "
            "open requests. If wrong reads come back, the fault is still live.",
        ],
        "Run with `--disable-radix-cache`, or give every request a new `cache_salt`. Either "
        "computes each prompt in full.",
    ),
    Fault.TRANSFER: ReportAdvice(
        "The KV transfer from prefill to decode gives wrong data",
        "The prefill server read a prompt with a known answer rightly, and the decode server then "
        "answered it wrongly. The KV data is damaged on its way, or in the decode server.",
        [
            "Read both servers' logs for transfer errors, and check the link between them.",
            "Restart both servers, then try another `--disaggregation-transfer-backend`.",
        ],
        "Serve from an engine that does its own prefill.",
    ),
    Fault.COMPUTATION: ReportAdvice(
        "Answers are wrong with or without the cache",
        "A prompt with a known answer was answered wrongly although its prefix was computed "
        "afresh, so the prefix cache does not account for it. Suspect a GPU, a kernel, the "
        "weights, or requests of one batch that overwrite each other's KV data.",
        [
            "Look for `Xid` and ECC errors in `dmesg` and `nvidia-smi -q`, and restart the engine.",
            "If it began with a weight update or an upgrade, go back.",
        ],
        "Take the engine out of service. Bypassing the cache will not help.",
    ),
    Fault.KV_CANARY: ReportAdvice(
        "The engine reports a kv_canary violation",
        "SGLang's own check found KV data that is not what was written. Its log line says which "
        "check failed. The watchdog's probes have not confirmed it.",
        [
            "Find the `kv_canary violation` line in the engine's log, and add it to this report.",
            "Restart the engine, which discards the damaged data.",
        ],
        "Take the engine out of service until it has been restarted.",
    ),
}


def _fault(incident: Incident) -> Fault:
    return next((fault for fault in Fault if fault == incident.reason_code), Fault.COMPUTATION)


def findings(incident: Incident) -> list[str]:
    figures = incident.figures
    rows = [("Engine", code(incident.engine))]
    for source in "cached", "uncached":
        if total := figures.get(f"{source}_reads"):
            rows.append((f"Wrong {source} reads", f"{figures.get(f'{source}_wrong')} of {total}"))
    for label, name in ("Cache tiers", "tiers"), ("DP ranks", "wrong_dp_ranks"):
        if name in figures:
            rows.append((f"{label} with wrong reads", plain(str(figures[name]).replace(",", ", "))))
    done = bullets(plain(step.text) for step in incident.remedies)
    return [
        section("Where", table(("Probes and audits", ""), rows)),
        section("What the watchdog did", done or "It applied no remedy."),
    ]


def advice(incident: Incident, epoch: Epoch | None) -> ReportAdvice:
    fault = _fault(incident)
    steps = [*_ADVICE[fault].steps, *flag_advice(epoch, partial(_suspects, incident))]
    steps.append(f"{code(f'sglang-watchdog affected {incident.id}')} lists the exposed responses.")
    if "storage" in str(incident.figures.get("tiers")):
        steps.append(
            "A flush leaves the storage tier as it is. `POST /hicache/storage-backend/clear` "
            "empties it, for every engine that shares it."
        )
    if "wrong_dp_ranks" in incident.figures:
        steps.append("If the same DP ranks go wrong after a restart, suspect their GPUs.")
    if fault is not Fault.TRANSFER:
        command = code(f"sglang-watchdog bisect {incident.id} -- COMMAND")
        steps.append(f"On a host without traffic, {command} finds the flag that it depends on.")
    return _ADVICE[fault]._replace(steps=steps)


def _suspects(incident: Incident, setup: Setup) -> Iterator[Check]:
    """The flags that are on, and that the place of the fault points to."""
    fault, flags = _fault(incident), setup.flags
    tiers = set(str(incident.figures.get("tiers", "")).split(","))
    fixes = []
    if fault in (Fault.CACHE, Fault.KV_CANARY):
        if "storage" in tiers and flags.get("hicache_storage_backend"):
            fixes.append(("The storage tier gave wrong reads.", "--hicache-storage-backend"))
        if flags.get("enable_hierarchical_cache"):
            fixes.append(("The hierarchical cache is on.", "--enable-hierarchical-cache"))
    if fault in (Fault.COMPUTATION, Fault.KV_CANARY) and flags.get("speculative_algorithm"):
        fixes.append(("Speculative decoding is on.", "--speculative-algorithm"))
    if setup.text("kv_cache_dtype").startswith("fp"):
        fixes.append(("The KV cache is quantized.", "--kv-cache-dtype"))
    for summary, option in fixes:
        yield Check(option, Level.ADVICE, summary, f"Start without {option}.")
