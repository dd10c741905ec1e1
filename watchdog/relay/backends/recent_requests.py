"""How the generation requests of the last few minutes ended. The caller passes the time in."""

from ...common.window import Window

WINDOW = 300.0


class RecentRequests:
    def __init__(self, now: float) -> None:
        self._began_at = now
        self._failed_at: float | None = None
        self._window = Window(WINDOW)

    def add(self, now: float, failure: str | None) -> None:
        """`failure` says how the request failed, if it did."""
        self._window.add(now, bool(failure), label=failure)
        if failure:
            self._failed_at = now

    def status(self, now: float) -> dict[str, object]:
        """The window is shorter while the watchdog is young, because these are not stored."""
        rate = self._window.rate(now)
        return {
            "window": round(min(WINDOW, now - self._began_at)),
            "total": rate.total,
            "failed": rate.bad,
            "failures": dict(self._window.labels(now)),
            "last_failed_ago": None if self._failed_at is None else round(now - self._failed_at),
        }
