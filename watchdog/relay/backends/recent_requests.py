"""How the generation requests of the last few minutes ended. The caller passes the time in."""

from collections import Counter, deque

WINDOW = 300.0
_BUCKET = 5.0


class RecentRequests:
    def __init__(self, now: float) -> None:
        self._began_at = now
        self._failed_at: float | None = None
        self._buckets: deque[tuple[float, Counter[str | None]]] = deque(
            maxlen=int(WINDOW / _BUCKET) + 1
        )

    def add(self, now: float, failure: str | None) -> None:
        """`failure` says how the request failed, if it did."""
        if not self._buckets or now >= self._buckets[-1][0] + _BUCKET:
            self._buckets.append((now, Counter()))
        self._buckets[-1][1][failure] += 1
        if failure:
            self._failed_at = now

    def status(self, now: float) -> dict[str, object]:
        """The window is shorter while the watchdog is young, because these are not stored."""
        ends: Counter[str | None] = Counter()
        for began_at, counts in self._buckets:
            if began_at > now - WINDOW:
                ends += counts
        failures = {how: count for how, count in ends.items() if how}
        return {
            "window": round(min(WINDOW, now - self._began_at)),
            "total": ends.total(),
            "failed": sum(failures.values()),
            "failures": failures,
            "last_failed_ago": None if self._failed_at is None else round(now - self._failed_at),
        }
