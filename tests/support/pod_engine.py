"""Takes the arguments of `sglang.launch_server`, and starts the stand-in that fits them."""

import argparse
import json
import os
import sys
from pathlib import Path


def words(options, *names):
    given = {name: getattr(options, name.replace("-", "_")) for name in names}
    return [f"--{name}={value}" for name, value in given.items() if value is not None]


if __name__ == "__main__":
    alone = "host", "port", "disaggregation-mode", "served-model-name"
    split = "nnodes", "node-rank", "dist-init-addr"
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in *alone, *split:
        parser.add_argument(f"--{name}")
    options, _ = parser.parse_known_args()
    if options.nnodes:
        command = [Path(__file__).with_name("split_engine.py"), *words(options, "port", *split)]
    else:
        command = ["-m", "sglang_watchdog.simulator", *words(options, *alone)]
        # No real engine loads in less time than its partner's watchdog takes to hear of it.
        command += "--load-delay=3", "--faults", json.dumps({"token_delay": 0.02})
    os.execv(sys.executable, [sys.executable, *command])
