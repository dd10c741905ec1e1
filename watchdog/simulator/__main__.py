"""`python -m sglang_watchdog.simulator --port N`"""

import asyncio
import signal
import sys

from .options import parse_options
from .server import SimulatedServer

options = parse_options(sys.argv[1:])
signal.signal(signal.SIGINT, signal.SIG_DFL)
if options.ignore_sigterm:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
try:
    asyncio.run(SimulatedServer(options).run())
except OSError as error:
    sys.exit(f"simulator: cannot listen on {options.host}:{options.port}: {error.strerror}")
