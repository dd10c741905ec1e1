"""`bisect` launching real SGLang, whose prefix cache gives stale data."""

import json
import os
import shlex
import subprocess

from support.product import COMMAND
from support.real_engine import ENGINE_TEST, reserved_engine

pytestmark = ENGINE_TEST


def test_a_stale_cache_ends_at_the_radix_cache_flag_within_six_launches(tmp_path):
    (fault := tmp_path / "stale.json").write_text(json.dumps({"share": 0.15, "part": 0.5}))
    # A read without the cache takes seconds on a CPU, so the launches get fewer than by default.
    options = ["--json", "--trials", "40", "--folder", tmp_path / "search"]
    with reserved_engine("--tp", "1", "--sleep-on-idle") as engine:
        done = subprocess.run(
            [*COMMAND, "bisect", *options, "--", *engine.command],
            env=os.environ | {"ENGINE_STALE_CACHE": str(fault)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=3600,
        )
        assert engine.processes() == []
    assert done.returncode == 0, done.stdout
    result = json.loads(done.stdout)
    working = shlex.join([*engine.command, "--disable-radix-cache"])
    assert result["cures"] == [{"suspects": ["the prefix cache"], "command": working}]
    assert len(result["launches"]) <= 6
