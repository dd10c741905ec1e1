"""`doctor` recommends the weight cache only where it can be used and would help."""

import json

import pytest

from sglang_watchdog.forensics.doctor.flag_checks import Setup, check_flags
from sglang_watchdog.recovery.history import VERSION
from support.product import cli
from support.simulator import Simulator

OFF = {"weight_cache_mode": "off", "device": "cuda", "quantization": None}


def checks(flags, load_time=None):
    return [check for check in check_flags(Setup(flags, load_time)) if check.name == "weight_cache"]


@pytest.mark.parametrize(
    ("flags", "load_time", "levels"),
    [
        (OFF, None, ["advice"]),
        (OFF | {"quantization": "fp8"}, 300, ["advice"]),
        (OFF, 20, []),
        ({"device": "cuda"}, 300, []),
        (OFF | {"device": "cpu"}, 300, []),
        (OFF | {"quantization": "awq"}, 300, []),
        (OFF | {"speculative_algorithm": "EAGLE"}, 300, []),
        (OFF | {"enable_eplb": True}, 300, []),
        (OFF | {"weight_cache_mode": "daemon"}, 20, ["advice"]),
        (OFF | {"weight_cache_mode": "client"}, 300, ["ok"]),
    ],
)
def test_when_the_weight_cache_is_recommended(flags, load_time, levels):
    assert [check.level for check in checks(flags, load_time)] == levels


def test_the_advice_gives_the_load_time_and_both_commands():
    [check] = checks(OFF, 300.2)
    assert "a load takes 5m" in check.summary
    assert "-m sglang.srt.weight_cache.daemon" in check.fix and "mode client" in check.fix


@pytest.mark.slow
@pytest.mark.parametrize("configured", [True, False], ids=["state_dir", "default directory"])
def test_doctor_reads_the_load_time_that_the_watchdog_stored(tmp_path, configured):
    state = tmp_path / ("elsewhere" if configured else "sglang-watchdog/30123")
    state.mkdir(parents=True)
    stored = {"version": VERSION, "engines": {"main": {"load_times": [420]}}}
    (state / "recovery.json").write_text(json.dumps(stored))
    with Simulator("--server-info", json.dumps(OFF)) as engine:
        settings = {"name": "main", "upstream": engine.url, "listen": "127.0.0.1:30123"}
        config = tmp_path / "config.yaml"
        config.write_text(json.dumps(settings | ({"state_dir": str(state)} if configured else {})))
        done = cli("doctor", "--config", config, env={"XDG_STATE_HOME": str(tmp_path)})
    assert "a load takes 7m" in done.stdout
