"""The metrics of the probes and the audits."""

from itertools import product

from prometheus_client import CollectorRegistry

from ...common.metrics import Families
from .audit import AuditOutcome
from .reads import Read, Source
from .turns import NotAudited

_PURPOSES = ("routine", "burst")


class IntegrityMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        make = Families(registry, "engine")
        self._reads = make.counter(
            "integrity_reads",
            "Probes and audits, by where their prefix came from. Those that `missed` the cache "
            "or are `unbypassed` prove nothing about it.",
            "source",
            "outcome",
        )
        self._tokens = make.counter(
            "integrity_tokens", "Tokens that the engine computed for probes and audits.", "purpose"
        )
        self.audits = make.counter(
            "audits",
            "Real turns that were scored again. `cache` and `decode` are the engine's faults. One "
            "that is `screened` was scored only on its own cache, and raised no doubt.",
            "outcome",
        )
        self.not_audited = make.counter(
            "turns_not_audited",
            "Turns that were picked for an audit, and cannot have one.",
            "reason",
        )
        self.failures = make.counter("integrity_failures", "Probes that got no usable answer.")
        self.probing = make.gauge(
            "integrity_probing",
            "1 if probes are on, the engine takes them, and they do not keep missing its cache.",
        )
        self.noise = make.gauge(
            "integrity_noise",
            "The median distance between two correct reads of a prompt, as a KL divergence for "
            "each token.",
        )

    def add_engine(self, engine: str) -> None:
        for labels in product(Source, ("sound", "wrong")):
            self._reads.labels(engine, *labels)
        for purpose in _PURPOSES:
            self._tokens.labels(engine, purpose)
        for outcome in (*AuditOutcome, "screened"):
            self.audits.labels(engine, outcome)
        for reason in NotAudited:
            self.not_audited.labels(engine, reason)
        for family in self.failures, self.probing, self.noise:
            family.labels(engine)

    def count_read(self, engine: str, read: Read) -> None:
        self._reads.labels(engine, read.source, "wrong" if read.wrong else "sound").inc()

    def count_tokens(self, engine: str, tokens: int, *, in_burst: bool) -> None:
        self._tokens.labels(engine, _PURPOSES[in_burst]).inc(tokens)
