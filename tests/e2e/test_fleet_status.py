"""`status` with several addresses, against real watchdogs."""

import json

import pytest

from sglang_watchdog.cli.status_output import StatusReply, show_fleet
from support.product import Product, cli
from support.receiver import Receiver, Reply
from support.simulator import Simulator
from support.waiting import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet():
    """Two watchdogs of one engine, and a third whose engine is not there."""
    with (
        Simulator() as engine,
        Product(engine.url) as first,
        Product(engine.url) as second,
        Product(f"http://127.0.0.1:{free_port()}") as out,
    ):
        first.wait_state("healthy")
        second.wait_state("healthy")
        yield first, second, out


def status(*ports, flags=()):
    return cli("status", *flags, *(f"--admin=127.0.0.1:{port}" for port in ports))


def test_the_trouble_comes_first(fleet):
    (well, _, out), gone = (each.admin_port for each in fleet), free_port()
    done = status(well, gone, out, well)
    print(done.stdout)
    head, *parts = done.stdout.split("\n\n")
    assert (done.returncode, head) == (1, "Watchdogs: 1 out, 1 unreachable, 1 ok.")
    assert [part.partition(". ")[0].partition(".\n")[0] for part in parts] == [
        f"127.0.0.1:{out}: out",
        f"127.0.0.1:{gone}: unreachable",
        f"127.0.0.1:{well}: ok",
    ]


def test_only_a_fleet_that_answers_and_serves_exits_with_0(fleet):
    first, second, _ = (each.admin_port for each in fleet)
    assert status(first, second).returncode == 0
    with Receiver() as stranger:
        done = status(first, stranger.url.rpartition(":")[2], flags=["--json"])
    wrong, well = json.loads(done.stdout)["watchdogs"]
    assert done.returncode == 1 and wrong["status"] is None and "no watchdog" in wrong["problem"]
    assert (well["admin"], well["problem"]) == (f"127.0.0.1:{first}", None)
    assert well["status"]["engines"][0]["ready"]
    assert "not an address" in status(first, "x").stderr


def test_one_address_gives_the_plain_status(fleet):
    port = fleet[0].admin_port
    assert status(port).stdout.startswith("sglang: healthy. ")
    assert json.loads(status(port, flags=["--json"]).stdout)["engines"][0]["name"] == "sglang"
    assert status(free_port()).returncode == 2


def test_a_degraded_engine_is_trouble_and_says_why(fleet, capsys):
    found = fleet[0].get("/api/status")
    found["engines"][0]["degradation"] = {"summary": "20% of requests fail."}
    show_fleet([StatusReply("gpu-1:30081", found)])
    shown = capsys.readouterr().out
    assert "gpu-1:30081: troubled." in shown and "  Degraded: 20% of requests fail.\n" in shown


def test_a_status_of_another_shape_is_an_error_without_a_traceback(fleet):
    found = fleet[0].get("/api/status")
    del found["engines"][0]["recovery"]["restarter"]
    with Receiver(Reply(body=json.dumps(found).encode())) as other_release:
        done = cli("status", "--admin", other_release.url)
    assert done.returncode == 2 and "of another release" in done.stderr
