"""Restarts, held requests and the operator's controls, against the simulator."""

import contextlib
import json
import shlex
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from support.clients import CHAT, FORMATS, HELLO, WITH_TOOLS, http, openai_client
from support.product import Product
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import wait_for
from support.watching import wait_for_polls

pytestmark = pytest.mark.slow

QUICK = ("--wedged-after", "1s", "--restart-after", "2s")
JSON = {"content-type": "application/json"}
SLOW_STREAM = HELLO | {"stream": True, "simulate": {"loop": " a1 b2", "loops": 50, "delay": 0.2}}


def unwedge_command(engine, marks):
    """A restart command that clears the engine's wedge, and appends an `x` to the file `marks`."""
    code = (
        f"import urllib.request as u; open({str(marks)!r}, 'a').write('x'); "
        f"u.build_opener(u.ProxyHandler({{}})).open('{engine.url}/simulator/faults', "
        f"b'{{\"wedge\": null}}')"
    )
    return shlex.join([sys.executable, "-c", code])


def timeline(product):
    return " ".join(
        event["text"] for incident in product.incidents() for event in incident["timeline"]
    )


def test_a_frozen_engine_is_wedged_restarted_once_and_healthy_again(engine, tmp_path):
    marks = tmp_path / "marks"
    flags = (
        "--wedged-after",
        "1s",
        "--restart-after",
        "4s",
        "--restart-command",
        unwedge_command(engine, marks),
    )
    with Receiver() as pager, Product(engine.url, *flags, "--webhook", pager.url) as product:
        product.wait_state("healthy")
        engine.wedge()
        assert product.wait_state("wedged")["stalled_for"] >= 1 and not marks.exists()
        pager.wait_for_page("wedge", "resolved")
        assert product.wait_metric("restarts_total", 1, outcome="recovered") == 1
        assert marks.read_text() == "x" and product.status()["state"] == "healthy"
        assert [page["status"] for page in pager.pages()] == ["firing", "resolved"]


def test_requests_outlive_the_restart_of_a_child_that_ignores_sigterm():
    engine = Simulator("--ignore-sigterm", "--load-delay", "0.5")
    with Product(None, *QUICK, command=engine.command) as product, ThreadPoolExecutor(24) as pool:
        product.wait_state("healthy")
        old = psutil.Process(engine.state()["pid"])
        begun = openai_client(product.url).chat.completions.create(
            **HELLO, stream=True, extra_body=SLOW_STREAM
        )
        next(chunk for chunk in begun if chunk.choices[0].delta.content)
        engine.wedge()
        kinds = [(ask, stream) for ask in FORMATS.values() for stream in (True, False)] * 2
        turns = [pool.submit(ask, product.url, WITH_TOOLS, stream) for ask, stream in kinds]
        paired = pool.submit(http.post, product.url + CHAT, json=HELLO | {"bootstrap_room": 1})
        product.wait_state("wedged")
        turns += [pool.submit(ask, product.url, WITH_TOOLS, stream) for ask, stream in kinds[:8]]
        assert [len(turn.result().calls) for turn in turns] == [1] * 20
        with pytest.raises(openai.APIError, match="The engine"):
            list(begun)
        assert paired.result().status_code in (502, 503) and not old.is_running()
        assert len(engine.requests()) == product.wait_metric("responses_total", 20) == 20
        assert "fired up and ready" in product.log()
        product.process.kill()
        wait_for(lambda: engine.state() is None, what="the orphan to end")


def test_a_child_that_dies_is_restarted_and_one_that_never_served_ends_the_watchdog():
    engine = Simulator()
    with Product(None, command=engine.command) as product:
        product.wait_state("healthy")
        psutil.Process(engine.state()["pid"]).kill()
        product.wait_metric("restarts_total", 1, outcome="recovered")
        assert [incident["kind"] for incident in product.incidents()] == ["down"]
    assert product.process.returncode == 0 and engine.state() is None
    broken = Product(engine.url, command=["sh", "-c", "exit 7"])
    assert subprocess.run(broken.command, capture_output=True, timeout=60).returncode == 7


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("sleep 600", "timed out"),
        ("sh -c 'exit 3'", "status 3"),
        ("/no/such/hook", "was not found"),
        ("true", "still there"),
    ],
)
def test_a_hook_that_hangs_fails_or_is_missing_gives_a_clear_incident(engine, command, said):
    config = {"restart": {"timeout": "1s"}, "recovery": {"max_restarts": 1, "min_interval": "1s"}}
    with (
        Receiver() as pager,
        Product(
            engine.url, *QUICK, "--restart-command", command, "--webhook", pager.url, config=config
        ) as product,
    ):
        product.wait_state("healthy")
        engine.wedge()
        pager.wait_for_page("gave_up")
        assert said in timeline(product)
        assert http.get(f"{product.url}/v1/models").status_code == 200
        engine.heal()
        pager.wait_for_page("gave_up", "resolved")
        assert http.post(product.url + CHAT, json=HELLO).status_code == 200


def test_killing_the_watchdog_resets_neither_budget_nor_pause_and_pages_nobody_twice(
    engine, tmp_path
):
    marks = tmp_path / "marks"
    with (
        Receiver() as pager,
        Product(
            engine.url,
            *QUICK,
            "--restart-command",
            unwedge_command(engine, marks),
            "--webhook",
            pager.url,
        ) as product,
    ):
        product.wait_state("healthy")
        http.post(
            product.url + CHAT,
            json=HELLO | {"simulate": {"content": " ".join(map(str, range(99)))}},
        )
        engine.wedge()
        pager.wait_for_page("wedge", "resolved")
        assert product.cli("pause", "--for", "30m").returncode == 0
        engine.wedge()
        # The command reads the store, so what it shows survives the kill.
        stored = partial(product.cli, "incidents", "--json")
        wait_for(lambda: stored().stdout.count("firing page reached") == 2)
        product.kill()
        product.start().wait_state("wedged")
        assert product.status()["recovery"]["paused"] and product.cli("resume").returncode == 0
        wait_for(lambda: product.status()["recovery"]["decision_code"] == "backing_off")
        engine.heal()
        wait_for(lambda: len(pager.pages("wedge", "resolved")) == 2)
        assert (
            marks.read_text() == "x"
            and len(pager.pages("wedge", "firing")) == len(product.incidents()) == 2
        )


def test_a_dry_run_only_says_what_it_would_do(engine, tmp_path):
    marks = tmp_path / "marks"
    with Product(
        engine.url,
        *QUICK,
        "--restart-command",
        unwedge_command(engine, marks),
        config={"recovery": {"dry_run": True}},
    ) as product:
        product.wait_state("healthy")
        engine.wedge()
        wait_for(lambda: "Dry run" in timeline(product))
        assert not marks.exists()


def test_holding_ends_in_503_with_retry_after(engine):
    with Product(
        engine.url,
        "--wedged-after",
        "1s",
        "--restart-command",
        "true",
        config={"relay": {"hold_for": "1s"}},
    ) as product:
        product.wait_state("healthy")
        engine.wedge()
        product.wait_state("wedged")
        response = http.post(product.url + CHAT, json=HELLO)
        assert (response.status_code, response.json()["error"]["code"]) == (503, "hold_expired")
        assert int(response.headers["Retry-After"]) > 0


def test_the_controls_need_the_token_and_refuse_other_origins():
    engine, token = Simulator(), {"SGLANG_WATCHDOG_ADMIN_TOKEN": "admin-token"}
    with Product(None, command=engine.command, env=token) as product:
        product.wait_state("healthy")
        assert "SGLANG_WATCHDOG_ADMIN_TOKEN" in product.cli("drain").stderr
        headers = {"Authorization": "Bearer admin-token", "Origin": "https://elsewhere.example"}
        assert product.post("/api/restart", headers=headers).status_code == 403
        assert product.cli("drain", env=token).returncode == 0
        assert http.post(product.url + CHAT, json=HELLO).status_code == 503
        assert product.cli("status").returncode == 1
        assert product.cli("drain", "--undo", env=token).returncode == 0
        old = engine.state()["pid"]
        assert product.cli("pause", "--for", "1s", env=token).returncode == 0
        assert json.loads(product.cli("restart", "--json", env=token).stdout)["engines"][0][
            "restarting"
        ]
        product.wait_metric("restarts_total", 1, outcome="recovered")
        assert engine.state()["pid"] != old and product.incidents() == []
        wait_for(lambda: not product.status()["recovery"]["paused"], what="the pause to expire")
        assert "sglang: healthy" in product.cli("status").stdout


def test_a_group_restarts_in_order_as_one_action(tmp_path):
    order = tmp_path / "order"
    with Simulator() as first, Simulator() as second:
        engines = [
            {
                "name": name,
                "upstream": each.url,
                "restart": {
                    "timeout": "2s",
                    "command": [
                        "sh",
                        "-c",
                        f"printf {name} >>{order}; {unwedge_command(each, tmp_path / 'marks')}",
                    ],
                },
            }
            for name, each in (("b", second), ("a", first))
        ]
        with Product(
            None, *QUICK, config={"engines": engines, "recovery": {"groups": [["a", "b"]]}}
        ) as product:
            assert product.wait_state("healthy", name="a") and product.wait_state(
                "healthy", name="b"
            )
            second.wedge()
            product.wait_metric("restarts_total", 1, engine="b", outcome="recovered")
            assert order.read_text() == "ab"


def test_a_storm_of_cancels_is_counted_and_reaches_the_engine(engine):
    body = json.dumps(SLOW_STREAM).encode()
    with Product(engine.url) as product:
        clients = [socket.create_connection(("127.0.0.1", product.port)) for _ in range(80)]
        for client in clients:
            client.sendall(
                b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b"
                % (CHAT.encode(), len(body), body)
            )
        for client in clients:
            client.recv(1)
        for client in clients:
            client.close()
        wait_for(lambda: len(engine.cancellations()) == 80)
        assert engine.cancellations()[-1] - engine.cancellations()[0] > 1
        assert (product.metric("cancel_storms_total"), product.metric("cancellations_total")) == (
            1,
            80,
        )


def test_the_remedies_for_a_spike_come_in_order(engine):
    config = {
        "recovery": {
            "spike_remedies": ["flush_cache", "cap_concurrency"],
            "remedy_interval": "1s",
            "concurrency_cap": 2,
        }
    }
    with Product(engine.url, config=config) as product:
        product.wait_state("healthy")
        for _ in range(8):
            http.post(product.url + CHAT, json=WITH_TOOLS | {"simulate": "leak"})
        wait_for(lambda: product.status()["relay"]["cap"] == 2)
        assert len(engine.calls("/flush_cache")) == 1
        assert timeline(product).index("Flushed") < timeline(product).index("Capped")


def test_a_real_supervisord_replaces_the_engine(tmp_path):
    engine, scripts = (
        Simulator("--ignore-sigterm", "--load-delay", "2"),
        Path(sys.executable).parent,
    )
    config = tmp_path / "supervisord.conf"
    config.write_text(
        f"[supervisord]\nnodaemon=true\nlogfile={tmp_path}/log\npidfile={tmp_path}/pid\nchildlogdir={tmp_path}\n"
        f"[unix_http_server]\nfile={tmp_path}/s\n[supervisorctl]\nserverurl=unix://{tmp_path}/s\n"
        "[rpcinterface:supervisor]\nsupervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
        f"[program:engine]\ncommand={shlex.join(engine.command)}\nautorestart=true\nstopsignal=KILL\nkillasgroup=true\n"
    )
    supervisor = subprocess.Popen(
        [scripts / "supervisord", "-c", config], stdout=subprocess.DEVNULL
    )
    hook = f"{scripts}/supervisorctl -c {config} restart engine"
    try:
        with Product(
            engine.url,
            *QUICK,
            "--restart-command",
            hook,
            config={"recovery": {"min_interval": 0, "restart_after": "3s"}},
        ) as product:
            wait_for(
                lambda: product.status()["evidence"]["processes"] and product.status()["ready"], 60
            )
            old = engine.state()["pid"]
            engine.wedge()
            product.wait_metric("restarts_total", 1, 60, outcome="recovered")
            new = engine.state()["pid"]
            assert new != old
            # When supervisord restarts it by itself, the watchdog leaves the new one to load.
            wait_for(lambda: new in [p["pid"] for p in product.status()["evidence"]["processes"]])
            psutil.Process(new).kill()
            # The port may open again before the watchdog has seen the engine as down.
            wait_for(lambda: product.status()["state"] != "healthy", what="the exit to be seen")
            product.wait_state("healthy")
            assert engine.state()["pid"] != new and product.metric("restarts_total") == 1
    finally:
        supervisor.terminate()
        supervisor.wait()


def test_the_liveness_route_fails_only_until_the_old_engine_is_gone():
    with (
        Simulator() as engine,
        Product(
            engine.url, *QUICK, config={"restart": {"kubernetes": {"method": "liveness"}}}
        ) as product,
    ):

        def is_live():
            return product.request("GET", "/livez/engine").is_success

        product.wait_state("healthy")
        assert is_live()
        engine.wedge()
        wait_for(lambda: not is_live())
        assert product.status()["stalled_for"] >= 2
        engine.stop()
        wait_for(is_live)
        engine.start()
        product.wait_metric("restarts_total", 1, outcome="recovered")


def test_a_hook_that_kills_the_engine_and_starts_nothing_is_a_failed_restart():
    config = {"restart": {"timeout": "1s"}}
    hook = ("--restart-command", "sh -c 'kill -9 $RESTART_PIDS'")
    with Simulator() as engine, Product(engine.url, *QUICK, *hook, config=config) as product:
        wait_for(lambda: product.status()["evidence"]["processes"])
        engine.wedge()
        wait_for(lambda: "no process of a new one has appeared" in timeline(product), 60)


def test_a_key_that_is_changed_before_the_engines_restarts_nothing(tmp_path):
    marks = tmp_path / "marks"
    flags, config = (*QUICK, "--restart-command", f"touch {marks}"), {"api_key": "the-old-key"}
    with (
        Simulator("--api-key", "the-old-key") as engine,
        Product(engine.url, *flags, config=config) as product,
    ):
        product.wait_state("healthy")
        product.config_file.write_text("api_key: the-new-key\n")
        product.process.send_signal(signal.SIGHUP)
        product.wait_metric("engine_probes_refused", 1)
        wait_for_polls(engine, 20)  # At six a second, these outlast both limits.
        assert product.status()["reason_code"] == "key_refused"
        assert not marks.exists() and product.incidents() == []


def test_an_engine_that_loads_behind_a_proxys_502_is_restarted_once(engine, tmp_path):
    marks, loaded, refused = tmp_path / "marks", threading.Event(), []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with contextlib.suppress(httpx.HTTPError, OSError):
                reply = httpx.Response(502)
                if loaded.is_set() or not marks.exists():
                    url = engine.url + self.path
                    reply = http.request(self.command, url, content=body, headers=JSON, timeout=30)
                else:
                    refused.append(self.path)
                self.send_response(reply.status_code)
                self.end_headers()
                self.wfile.write(reply.content)

        do_GET = do_POST

    hook = ("--restart-command", unwedge_command(engine, marks))
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url, config = f"http://127.0.0.1:{proxy.server_port}", {"recovery": {"min_interval": 0}}
        with Product(url, *QUICK, *hook, config=config) as product:
            product.wait_state("healthy")
            engine.wedge()
            wait_for(marks.exists)
            wait_for(lambda: len(refused) >= 80, 60, "polls for longer than both limits")
            loaded.set()
            product.wait_metric("restarts_total", 1, outcome="recovered")
        proxy.shutdown()
    assert marks.read_text() == "x"
