"""systemd, Docker and a restart webhook, against stand-ins."""

import json
import math
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from sglang_watchdog.recovery.errors import RestartError
from sglang_watchdog.recovery.restarters.docker import DockerRestarter
from sglang_watchdog.recovery.restarters.systemd import SystemdRestarter
from sglang_watchdog.recovery.settings import DockerSettings, RestartSettings, SystemdSettings
from sglang_watchdog.service.doctor import check_restart
from support.product import Product
from support.receiver import Receiver, Reply
from support.simulator import Simulator
from support.waiting import wait_for

QUICK = ("--wedged-after", "1s", "--restart-after", "1s")
SYSTEMCTL = """#!/bin/sh
here=$(dirname "$0")
case $3 in
  show) if [ -e "$here/killed" ]; then state=failed; else state=active; fi
        printf 'LoadState=loaded\\nActiveState=%s\\nSubState=x\\nInvocationID=1\\n' $state; exit;;
  kill) touch "$here/killed"; kill -9 "$(cat "$here/pid")";;
  start) rm "$here/killed";;
esac
echo "$*" >> "$here/calls"
"""


@pytest.mark.slow
def test_a_unit_is_killed_not_asked_and_then_started(tmp_path):
    (tmp_path / "systemctl").write_text(SYSTEMCTL)
    (tmp_path / "systemctl").chmod(0o755)
    config, path = (
        {"restart": {"systemd": {"unit": "sglang.service", "user": True}}},
        f"{tmp_path}:{os.environ['PATH']}",
    )
    with (
        Simulator() as engine,
        Product(engine.url, *QUICK, config=config, env={"PATH": path}) as product,
    ):
        (tmp_path / "pid").write_text(str(engine.process.pid))
        product.wait_state("healthy")
        engine.wedge()
        product.wait_state("starting")
        engine.restart()
        product.wait_metric("restarts_total", 1, outcome="recovered")
    verbs = ("kill --signal=SIGKILL", "reset-failed", "start --no-block")
    assert (tmp_path / "calls").read_text().splitlines() == [
        f"--user --no-ask-password {verb} -- sglang.service" for verb in verbs
    ]


@pytest.fixture
def systemctl(monkeypatch):
    """Makes a stand-in of some shell cases. Any user may run it, which `tmp_path` forbids."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

        def install(cases):
            (folder / "systemctl").write_text(
                f'#!/bin/sh\ncd {folder}\ncase "$*" in\n{cases}\n'
                '*show*) printf "LoadState=loaded\\nInvocationID=1\\nActiveState="; cat state;;\n'
                "*) echo $3 >> calls;;\nesac\n"
            )
            (folder / "systemctl").chmod(0o755)
            (folder / "state").write_text("active")
            return folder

        yield install


async def restart_unit():
    replacement = SimpleNamespace(deadline=math.inf, wait_until_released=AsyncMock())
    await SystemdRestarter(SystemdSettings(unit="sglang.service")).restart(replacement)


@pytest.mark.parametrize(
    "dying",
    [
        "sleep 0.5",
        pytest.param("echo deactivating > new; mv new state; sleep 6", marks=pytest.mark.slow),
    ],
)
async def test_a_kill_that_reports_an_error_but_works_is_followed_by_a_start(systemctl, dying):
    """systemd 255 does this to a process with threads."""
    folder = systemctl(
        f"*kill*) ({dying}; echo failed > new; mv new state) >/dev/null 2>&1 &\n"
        "echo Failed to send signal SIGKILL to auxiliary processes >&2; exit 1;;"
    )
    await restart_unit()
    assert (folder / "calls").read_text().split() == ["reset-failed", "start"]


@pytest.mark.slow
async def test_a_refused_kill_fails_with_its_cause_without_waiting_for_the_deadline(systemctl):
    folder = systemctl("*kill*) echo Access denied >&2; exit 1;;")
    with pytest.raises(RestartError, match="Access denied"):
        await restart_unit()
    assert not (folder / "calls").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize(
    ("service_user", "polkit_allows", "ok", "words"),
    [
        ("nobody", "root", False, "Access denied for nobody"),
        ("nobody", "nobody", True, "polkit lets nobody start"),
        ("no-such-user", "root", False, "no user no-such-user"),
        ("", "root", True, "root may restart"),
    ],
)
async def test_root_checks_the_permission_of_the_services_user(
    systemctl, service_user, polkit_allows, ok, words
):
    systemctl(
        f"*User*sglang-watchdog.service) echo {service_user};;\n"
        f"*start*) echo Access denied for $(id -un) >&2; [ $(id -un) = {polkit_allows} ];;"
    )
    check = await check_restart(RestartSettings(systemd={"unit": "sglang.service"}))
    assert (check.level == "ok") == ok and words in check.summary


def container(status, policy="no", error=""):
    return Reply(
        body=json.dumps(
            {
                "State": {"Status": status, "StartedAt": "t", "Error": error},
                "HostConfig": {"RestartPolicy": {"Name": policy}},
            }
        ).encode()
    )


@pytest.mark.slow
@pytest.mark.parametrize("restarter", ["docker", "webhook"])
def test_a_service_is_asked_once(restarter):
    with Receiver(default=container("running")) as service, Simulator() as engine:
        settings = {
            "docker": {"container": "sglang", "host": service.url},
            "webhook": {"url": f"{service.url}/hook", "token": "hook-token"},
        }
        with Product(
            engine.url, *QUICK, config={"restart": {restarter: settings[restarter]}}
        ) as product:
            product.wait_state("healthy")
            engine.wedge()
            wait_for(lambda: any(request.method == "POST" for request in service.requests))
            engine.restart()
            product.wait_metric("restarts_total", 1, outcome="recovered")
    (post,) = [request for request in service.requests if request.method == "POST"]
    if restarter == "docker":
        assert post.path == "/containers/sglang/restart?t=0&signal=SIGKILL"
    else:
        assert (post.json["engine"], post.headers["authorization"]) == (
            "sglang",
            "Bearer hook-token",
        )


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (container("restarting"), "restarting"),
        (container("exited", "always"), "stopped"),
        (container("exited"), "dead"),
        (container("exited", "unless-stopped", "error running prestart hook #0"), "dead"),
        (container("created", "always", "could not select device driver"), "dead"),
        (container("restarting", "always", "an earlier error"), "restarting"),
    ],
)
async def test_dockers_own_supervision_is_respected(reply, status):
    with Receiver(reply) as docker:
        assert (
            await DockerRestarter(DockerSettings(container="c", host=docker.url)).supervision()
        ).status == status


@pytest.mark.parametrize(("answer", "allowed"), [(404, True), (403, False)])
async def test_permission_is_checked_without_touching_the_container(answer, allowed):
    with Receiver(container("running"), answer) as docker:
        check = await check_restart(
            RestartSettings(docker={"container": "sglang", "host": docker.url})
        )
    assert (check.level == "ok") == allowed and "/sglang/" not in docker.requests[1].path


@pytest.mark.parametrize("restarter", ["docker", "webhook"])
async def test_a_service_that_is_down_is_named_without_its_url(restarter):
    with Receiver() as service:
        url = f"{service.url}/secret-path"
    settings = {"docker": {"container": "c", "host": url}, "webhook": {"url": url}}
    check = await check_restart(RestartSettings(**{restarter: settings[restarter]}))
    assert check.level == "error"
    assert ": connection refused" in str(check) and "secret-path" not in str(check)
