"""Have the kubelet restart the engine's container, by failing its liveness probe."""

import asyncio
import time

from ...common.durations import format_duration
from ..errors import RestartError
from ..release import POLL
from ..replacement import Replacement
from .base import Restarter


class LivenessRestarter(Restarter):
    """The probe fails only until the old engine has gone, or the new one would be killed too."""

    name = "kubernetes_liveness"
    is_hook = True
    always_restarts_dead_engine = True

    def __init__(self) -> None:
        self._failing = False
        self._failures = 0

    def probe(self) -> bool:
        """Answer the kubelet's liveness probe. False makes the probe fail."""
        self._failures += self._failing
        return not self._failing

    async def restart(self, replacement: Replacement) -> str:
        if replacement.engine.restart.kill_first and replacement.old_processes:
            await replacement.kill_old()
            return "killed the engine's processes, and the kubelet starts its container again"
        self._failing, self._failures = True, 0
        try:
            while not replacement.old_engine_gone:
                if replacement.recovered:
                    return "the engine came back before the kubelet had killed it"
                if time.monotonic() >= replacement.deadline:
                    raise RestartError(self._describe_timeout(replacement.engine.restart.timeout))
                await asyncio.sleep(POLL)
        finally:
            self._failing = False
        return "failed the liveness probe until the engine's container was gone"

    async def check(self) -> str:
        return "it needs no permission; the engine's liveness probe must call /livez/engine"

    def _describe_timeout(self, timeout: float) -> str:
        limit = format_duration(timeout)
        if not self._failures:
            return f"no liveness probe called /livez/engine within {limit}"
        return (
            f"the liveness probe failed for {limit} and the engine still runs; lower the probe's "
            "failureThreshold and terminationGracePeriodSeconds, or raise restart.timeout"
        )
