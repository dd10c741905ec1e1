"""Every shipped file, checked by the program that will read it."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml
from typer.testing import CliRunner

from sglang_watchdog.cli.main import build
from support.clients import http
from support.shared import ROOT
from support.simulator import Simulator
from support.tools import output_of, program, server
from support.waiting import free_port, wait_for

DEPLOY = ROOT / "deploy"
RULES = [
    rule
    for group in yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
]


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_a_shipped_config_is_valid(path):
    done = CliRunner().invoke(build(), ["check-config", str(path)], catch_exceptions=False)
    assert done.exit_code == 0, done.output


def test_the_pairs_router_reaches_the_prefill_server_through_its_relay():
    engines = yaml.safe_load((ROOT / "config/systemd-pair.yaml").read_text())["engines"]
    [listen] = [engine["listen"] for engine in engines if engine["role"] == "prefill"]
    assert f"--prefill http://{listen} " in (DEPLOY / "systemd/engines/router.env").read_text()


def test_generated_files_are_up_to_date(tmp_path):
    output_of(sys.executable, ROOT / "dashboards/generate.py", tmp_path)
    for name in ("fleet.json", "engine.json", "quality.json"):
        assert (tmp_path / name).read_text() == (ROOT / "dashboards" / name).read_text()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_a_rule_has_a_runbook_section_and_cases_that_fire_and_do_not(rule):
    anchor = rule["annotations"]["runbook_url"].partition("#")[2]
    assert f"\n## {anchor}\n" in (ROOT / "docs/runbook.md").read_text()
    tests = yaml.safe_load((DEPLOY / "prometheus/rules.test.yml").read_text())["tests"]
    cases = [
        case
        for test in tests
        for case in test.get("alert_rule_test", ())
        if case["alertname"] == rule["alert"]
    ]
    assert {bool(case.get("exp_alerts")) for case in cases} == {True, False}
    subject = "model" if "service:" in rule["expr"] else "instance"
    assert f"$labels.{subject}" in rule["annotations"]["summary"]


def test_the_dockerfile_passes_hadolint():
    output_of(Path(sys.executable).with_name("hadolint"), DEPLOY / "docker/Dockerfile")


@pytest.mark.tools
def test_the_rules_pass_promtool():
    output_of(program("promtool"), "test", "rules", "rules.test.yml", cwd=DEPLOY / "prometheus")


@pytest.fixture
def services():
    variables = os.environ | {"MODEL": "m", "DOCKER_GID": "999"}
    stack = output_of(program("docker-compose"), "config", cwd=DEPLOY / "compose", env=variables)
    return yaml.safe_load(stack)["services"]


@pytest.mark.tools
def test_compose_shows_the_watchdog_the_engines_processes_sockets_and_gpus(services):
    engine, watchdog = services["engine"], services["watchdog"]
    assert watchdog["pid"] == "host"
    assert watchdog["deploy"] == engine["deploy"]
    assert watchdog["environment"]["NVIDIA_DRIVER_CAPABILITIES"] == "utility"
    # A third container owns the network, so that either of the two can restart by itself.
    assert watchdog["network_mode"] == engine["network_mode"] == "service:network"
    config = yaml.safe_load((ROOT / "config/compose.yaml").read_text())
    assert config["upstream"] == "http://127.0.0.1:30000"
    (job,) = yaml.safe_load((DEPLOY / "compose/prometheus.yml").read_text())["scrape_configs"]
    (alias,) = services["network"]["networks"]["default"]["aliases"]
    assert job["static_configs"] == [{"targets": [f"{alias}:30081"]}]


@pytest.mark.tools
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file capabilities")
def test_composes_watchdog_reads_stacks_in_another_pid_namespace_without_root(services):
    """No Docker runs here. The wrapper is made as in the Dockerfile, and `setpriv` drops root."""
    wrapper, *options, _ = services["watchdog"]["entrypoint"]
    added = "".join(f",+{name.lower()}" for name in services["watchdog"]["cap_add"])
    granted = re.search(r"setcap (\S+)", (DEPLOY / "docker/Dockerfile").read_text())[1]
    engine, admin = Simulator(), free_port()
    engine.command[:0] = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*engine.command[:4], "true"], capture_output=True).returncode:
        pytest.skip("no PID namespace can be made")

    def engine_status():
        with contextlib.suppress(httpx.TransportError):
            return http.get(f"http://127.0.0.1:{admin}/api/status").json()["engines"][0]
        return {}

    with engine, tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 10001, 10001)
        config = {"upstream": engine.url, "listen": free_port(), "admin": admin}
        Path(folder, "config.yaml").write_text(yaml.safe_dump(config | {"state_dir": folder}))
        copy = shutil.copy(program("setpriv"), Path(folder, wrapper))
        output_of(program("setcap"), granted, copy)
        docker = ["setpriv", f"--bounding-set=-all{added}", "--reuid=10001", "env"]
        # Python may be in root's home, which `env` may enter but the wrapper may not.
        serve = ["env", Path(sys.executable).with_name("sglang-watchdog"), "serve"]
        with server(*docker, copy, *options, *serve, f"--config={folder}/config.yaml") as watchdog:
            wait_for(lambda: engine_status().get("state") == "healthy", 60)
            status = Path(f"/proc/{watchdog.pid}/status").read_text()
            engine.wedge()
            assert wait_for(lambda: engine_status()["evidence"].get("stacks"), 40, "stacks")
    dac_read_search, sys_ptrace, syslog = 1 << 2, 1 << 19, 1 << 34
    assert f"CapEff:\t{dac_read_search | sys_ptrace | syslog:016x}" in status
    assert "NoNewPrivs:\t1" in status


@pytest.mark.tools
def test_the_compose_stack_is_valid(services, tmp_path):
    folder = DEPLOY / "compose"
    volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
    mounts = [volume["source"] for volume in volumes if volume["type"] == "bind"]
    assert [
        source
        for source in mounts
        if not Path(source).is_relative_to(ROOT) or not Path(source).exists()
    ] == ["/var/run/docker.sock"]
    for path in (folder / "prometheus.yml", DEPLOY / "prometheus/rules.yml"):
        shutil.copy(path, tmp_path)
    output_of(program("promtool"), "check", "config", tmp_path / "prometheus.yml")
    output_of(program("amtool"), "check-config", folder / "alertmanager.yml")


@pytest.mark.tools
def test_the_units_pass_systemd_analyze(tmp_path):
    """Only the programs' paths are replaced, since they are not installed here."""
    for unit in (*DEPLOY.glob("systemd/*.service"), *DEPLOY.glob("systemd/*.socket")):
        (tmp_path / unit.name).write_text(re.sub(r"=/opt/\S+", "=/bin/true", unit.read_text()))
    units = [path.name.replace("@", "@main") for path in tmp_path.iterdir()]
    done = subprocess.run(
        [program("systemd-analyze"), "verify", *units], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
