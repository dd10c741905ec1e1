"""Pieces of PromQL. Metric names are given without their prefix.

Replicas often share an engine's name, so every aggregation keeps `instance` as well as `engine`.
"""

PREFIX = "sglang_watchdog_"
REPLICA = "instance, engine"
CHOSEN = 'engine=~"$engine", instance=~"$instance"'
BAD = 'verdict!="clean"'


def of(**labels: str) -> str:
    return ", ".join(f'{name}="{value}"' for name, value in labels.items())


def series(metric: str, *matchers: str) -> str:
    """Select a metric for the engines that are chosen in the dashboard."""
    return PREFIX + metric + "{" + ", ".join((CHOSEN, *matchers)) + "}"


def level(metric: str, *matchers: str, by: str = "", how: str = "sum") -> str:
    return _grouped(how, by, series(metric, *matchers))


def rate(metric: str, *matchers: str, by: str = "") -> str:
    return _grouped("sum", by, f"rate({series(metric, *matchers)}[$__rate_interval])")


def total(metric: str, *matchers: str, by: str = "") -> str:
    """How much a counter grew in the dashboard's time range."""
    return _grouped("sum", by, f"increase({series(metric, *matchers)}[$__range])")


def quantiles(histogram: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_bucket", by="le")
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 90, 99)}


def of_watchdogs(query: str) -> str:
    """Narrow a query without the label `engine` to the watchdogs of the chosen engines."""
    return f"{query} and on (job, instance) {series('engine_state')}"


def recorded(name: str) -> str:
    """Select a series that the shipped Prometheus rules record."""
    return name + "{" + CHOSEN + "}"


def share_of_turns(part: str, *, in_range: bool = False) -> str:
    """Of each service, from the shipped rules. With no turns it is NaN, and not 100%."""
    terms = part, "service:sglang_watchdog_turns:rate2m"
    if in_range:
        terms = tuple(f"sum_over_time({term}[$__range])" for term in terms)
    return " / on (job, namespace, model) group_left () ".join(terms)


def _grouped(how: str, by: str, query: str) -> str:
    return f"{how} by ({REPLICA}{by and ', '}{by}) ({query})"
