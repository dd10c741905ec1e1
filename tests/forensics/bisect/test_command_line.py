"""What a suspect of the operator's own does to the engine's command."""

import shlex

import pytest

from sglang_watchdog.forensics.bisect.suspects import changed_command, named_suspects


@pytest.mark.parametrize(
    ("flags", "changes", "removals", "changed"),
    [
        ("--kv-cache-dtype fp8 -tp 8 --port 1", [], ["kv-cache-dtype"], "-tp 8 --port 1"),
        ("--seed -1 -tp=8", [], ["--seed"], "-tp=8"),
        ("--scale=-0.5 -O3", [], ["--scale"], "-O3"),
        ("--bias -1e-3 -.5 '-x y' -q awq", [], ["--bias"], "-q awq"),
        ("-tp 8 -dp 2", [], ["-tp"], "-dp 2"),
        ("-tp=8 -q awq", ["-tp 4"], [], "-q awq -tp 4"),
        ("--page-size 4 -tp 8", ["--page-size=1"], [], "-tp 8 --page-size=1"),
        ("-m first", ["-m second"], [], "-m second"),
    ],
)
def test_a_launch_differs_in_the_suspect_alone(flags, changes, removals, changed):
    launcher = ["python3", "-m", "sglang.launch_server"]
    command = [*launcher, *shlex.split(flags)]
    found = named_suspects(command, changes, removals)
    assert changed_command(command, found) == [*launcher, *shlex.split(changed)]
