"""The simulator, but a prompt can make it crash or wedge. Run it with the simulator's flags.

Each failure adds a line to the file that `FAILURES` names.
"""

import asyncio
import os
import re
import signal
import sys

from aiohttp import web

from sglang_watchdog.simulator.options import parse_options
from sglang_watchdog.simulator.server import SimulatedServer

_POISON = re.compile(rb"poison: (crash|wedge) after ([\d.]+) s")


def poison(effect, after=0.0):
    return f"poison: {effect} after {after} s"


class Poisoned(SimulatedServer):
    async def _generate(self, request):
        if found := _POISON.search(await request.read()):
            asyncio.get_running_loop().call_later(float(found[2]), self._fail, found[1])
            if not float(found[2]):
                await asyncio.Event().wait()
        return await super()._generate(request)

    def _routes(self):
        return [*super()._routes(), web.post("/v1/embeddings", self._generate)]

    def _fail(self, effect):
        with open(os.environ["FAILURES"], "a") as failures:
            print(effect.decode(), file=failures)
        os.kill(os.getpid(), signal.SIGKILL if effect == b"crash" else signal.SIGSTOP)


if __name__ == "__main__":
    asyncio.run(Poisoned(parse_options(sys.argv[1:])).run())
