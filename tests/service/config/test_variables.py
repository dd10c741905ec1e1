"""A variable that was meant for the watchdog and sets nothing is an error."""

import sys

import pytest

from sglang_watchdog.cli.main import main
from support.product import cli

P = "SGLANG_WATCHDOG_"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(variables, settings=""):
        (file := tmp_path / "c.yaml").write_text(f"upstream: http://127.0.0.1:1\n{settings}")
        monkeypatch.setattr(sys, "argv", ["sglang-watchdog", "check-config", str(file)])
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (P + "MDOE", "MODE"),
        (P + "CAPTURES_KEEP_TEXT", "CAPTURES__KEEP_TEXT"),
        (P + "CAPTURES__KEEP__TEXT", "CAPTURES__KEEP_TEXT"),
        (P + "KEEP_TEXT", "CAPTURES__KEEP_TEXT"),
        (P + "HEALTH__WEDGD_AFTER", "HEALTH__WEDGED_AFTER"),
        (P + "RESTART_KUBERNETES_METHOD", "RESTART__KUBERNETES__METHOD"),
        (P + "_MODE", "MODE"),
        (P + "ADMIN__TOKEN", "ADMIN_TOKEN"),
        (P + "APIKEY", "API_KEY"),
        (P + "CONFIG_FILE", "CONFIG"),
        (P + "ADMIN_PORT", "ADMIN"),
        (P + "Mode", "MODE"),
        ("sglang_watchdog_config", "CONFIG"),
        ("SGLANG_WATCHODG_MODE", "MODE"),
        ("SGLANG-WATCHDOG_LOG_LEVEL", "LOG_LEVEL"),
    ],
)
def test_a_misspelt_variable_is_an_error_with_a_suggestion(check, written, meant):
    status, said = check({written: "a-value"})
    assert status == 2 and written in said and f"did you mean {P}{meant}?" in said
    assert "a-value" not in said


def test_a_variable_that_is_like_no_setting_is_an_error_too(check):
    status, said = check({P + "ZZZZ": "1"})
    assert status == 2 and "did you mean" not in said


@pytest.mark.parametrize("service", ["", "ADMIN_", "MODE_", "HEALTH__X_"])
def test_what_kubernetes_sets_for_a_service_stops_nothing(check, service):
    links = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "9000",
        "SERVICE_PORT_HTTP_ADMIN": "9000",
        "PORT": "tcp://10.0.0.1:9000",
        "PORT_9000_TCP": "tcp://10.0.0.1:9000",
        "PORT_9000_TCP_PROTO": "tcp",
        "PORT_9000_TCP_PORT": "9000",
        "PORT_53_UDP_ADDR": "10.0.0.1",
    }
    assert check({P + service + name: value for name, value in links.items()}) == (0, "")


def test_variables_that_are_read_are_no_error(check):
    variables = {
        P + "CONFIG": "c.yaml",
        P + "WORKER_TOKEN": "a-token",
        P + "WEDGED_AFTER": "30s",
        P + "PAGING__LABELS__zone": "a",
        P + "ADMIN_TOKEN__ENV": P + "SECOND_SECRET",
        P + "FIRST_SECRET": "a-key",
        P + "SECOND_SECRET": "a-token",
        "SGLANG_LOG_LEVEL": "info",
        "WATCHDOG_PID": "1",
    }
    assert check(variables, f"api_key: {{env: {P}FIRST_SECRET}}") == (0, "")


@pytest.mark.slow
def test_the_watchdog_does_not_start_with_one(tmp_path):
    flags = "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--state-dir", tmp_path
    done = cli("run", *flags, "--", "true", "--port", "1", env={P + "MDOE": "repair"}, timeout=20)
    assert done.returncode == 2 and f"did you mean {P}MODE?" in done.stderr
