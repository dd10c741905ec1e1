"""The commands that lead from bad responses to their cause, against the simulator."""

import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from sglang_watchdog.store.reader import Store
from support.clients import CHAT, WITH_TOOLS, block, dsml, http
from support.product import Product, cli
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "You are an agent."}


def json_of(done):
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def stored_responses(product):
    with Store.open(product.state_dir) as store:
        return sum(rate.total for rate in store.counts().values())


def send_traffic(product, count, **fields):
    def ask(number):
        messages = [SYSTEM, {"role": "user", "content": f"Task {time.time()} {number}"}]
        chosen = {name: values[number % len(values)] for name, values in fields.items()}
        http.post(
            product.url + CHAT, json=WITH_TOOLS | {"messages": messages} | chosen
        ).raise_for_status()

    before = stored_responses(product)
    with ThreadPoolExecutor(80) as pool:
        list(pool.map(ask, range(count)))
    wait_for(lambda: stored_responses(product) == before + count)


def test_replay_finds_load_and_cache_and_compare_separates_a_fix_from_a_useless_change(engine):
    engine.set(bad_share=0.3, only_cached=True, only_above_concurrency=60, first_token_delay=0.8)
    with Product(engine.url) as product:
        product.wait_state("healthy")
        send_traffic(product, 640)
        assert product.cli("mark", "raised max_tokens").returncode == 0
        send_traffic(product, 640)
        assert json_of(product.cli("compare", "--json"))["outcome"] == "no_better"

        engine.set(first_token_delay=0.15)
        spike = wait_for(product.incidents)[0]["id"]
        done = product.cli("replay", spike, "--concurrency", "10,80", "-n", "160", "--json")
        assert (
            json_of(done)["sentence"]
            == "Only under load and only with the cache: suspect the KV cache."
        )
        assert done.returncode == 1 and "This sends 640 requests" in done.stderr

        product.cli("mark", "turned the hierarchical cache off")
        engine.set(bad_share=0, first_token_delay=0.8)
        send_traffic(product, 320)
        assert "Better" in product.cli("compare").stdout


@pytest.mark.parametrize(
    ("fault", "field", "flag", "found"),
    [
        (
            {"only_above_temperature": 0.9},
            {"temperature": [0.2, 1.0]},
            ["--temperature", "0.2,1"],
            "temperature",
        ),
        ({"only_rank": 1}, {"routed_dp_rank": [0, 1]}, ["--rank", "0,1"], "rank"),
    ],
)
def test_other_hidden_causes_are_found(fault, field, flag, found):
    with Simulator("--dp-size", "2") as engine, Product(engine.url) as product:
        engine.set(bad_share=0.3, **fault)
        send_traffic(product, 300, **field)
        assert [
            cause["by"]
            for cause in json_of(product.cli("compare", "--by", "all", "--json"))["causes"]
        ] == [found]
        assert [cause["by"] for cause in product.get("/api/compare?by=all")["causes"]] == [found]
        unknown = product.request("GET", "/api/compare?engine=other")
        assert unknown.status_code == 404 and "no engine is called" in unknown.text
        done = cli(
            "replay",
            "--upstream",
            engine.url,
            "--concurrency",
            "4",
            "--cache",
            "on",
            *flag,
            "--json",
        )
        assert json_of(done)["factors"] == [found]


def test_replay_as_a_gate_passes_a_healthy_engine_and_fails_a_wedged_one(engine):
    gate = (
        "replay",
        "--upstream",
        engine.url,
        "--concurrency",
        "8",
        "--cache",
        "on",
        "-n",
        "8",
        "--mass-cancel",
        "--timeout",
        "2s",
    )
    engine.set(token_delay=0.05)
    engine.script({"loop": " a1 b2", "loops": 999}, match="long novel", repeat=True)
    passed = cli(*gate)
    assert (
        passed.returncode == 0
        and "still answers" in passed.stdout
        and len(engine.cancellations()) == 8
    )
    engine.wedge()
    failed = cli(*gate)
    assert failed.returncode == 1 and "fails: no answer in time" in failed.stdout


def test_replay_does_not_pass_a_mass_cancel_that_cancelled_nothing(engine):
    flags = "--upstream", engine.url, "--concurrency", "2", "--cache", "on", "-n", "2"
    engine.script({"status": 400}, match="long novel", repeat=True)
    done = cli("replay", *flags, "--mass-cancel")
    assert done.returncode == 1 and "still answers" not in done.stdout
    assert "mass cancel was not tested" in done.stdout and "HTTP 400" in done.stdout


def test_a_past_mark_splits_the_responses_of_a_running_watchdog(engine):
    with Product(engine.url) as product:
        product.wait_state("healthy")
        engine.set(bad_share=1)
        send_traffic(product, 30)
        changed_at = datetime.now(UTC).isoformat()
        engine.set(bad_share=0)
        send_traffic(product, 20)
        for at, error in ("1h ago", "began later"), ("2999-01-01", "future"), ("x", "not a time"):
            refused = product.cli("mark", "cache off", "--at", at)
            assert refused.returncode and error in refused.stderr
        assert "began at" in product.cli("mark", "cache off", "--at", changed_at).stdout
        send_traffic(product, 20)
        found = json_of(product.cli("compare", "--json"))
        assert [(each["bad"], each["total"]) for each in found["epochs"]] == [(30, 30), (0, 40)]


def files_of(product):
    return [path for path in product.state_dir.rglob("*") if path.is_file()]


def test_captures_are_private_hold_no_key_and_reach_no_log_or_page():
    keys, prompt = ("engine-secret-1", "client-secret-2"), "my private prompt"
    output = f"```\n```\n# @everyone \x1b[2J {keys[0]}\n\n{block(dsml('read', path='a'))}"
    request = WITH_TOOLS | {
        "messages": [{"role": "user", "content": f"{prompt} Bearer {keys[1]}"}],
        "temperature": 0.7,
    }
    with (
        Simulator("--api-key", keys[0]) as engine,
        Receiver() as pager,
        Product(
            engine.url, "--webhook", pager.url, "--keep-prompts", config={"api_key": keys[0]}
        ) as product,
    ):
        engine.script({"content": output}, repeat=True)
        product.wait_state("healthy")
        for _ in range(6):
            http.post(
                product.url + CHAT, json=request, headers={"Authorization": f"Bearer {keys[0]}"}
            ).raise_for_status()
        spike = pager.wait_for_page("leak_spike")["id"]
        product.wait_metric("captures_total", 6)
        wait_for(lambda: "0.5.23" in product.cli("report", spike).stdout)
        public = (
            product.log()
            + product.request("GET", "/metrics").text
            + json.dumps([pager.bodies(), product.incidents(), product.status()])
        )
        assert not any(text in public for text in (*keys, prompt, "everyone"))
        product.stop()

        assert not any(
            key.encode() in path.read_bytes() for key in keys for path in files_of(product)
        )
        assert {
            stat.S_IMODE(path.stat().st_mode)
            for path in files_of(product)
            if path.suffix in (".json", ".db")
        } == {0o600}
        report = product.cli("report", spike).stdout
        assert (
            "````" in report and "0.7" in report and prompt not in report and "\x1b" not in report
        )
        assert prompt in product.cli("report", spike, "--prompts").stdout
        assert json_of(product.cli("incidents", "--json"))["incidents"][0]["id"] == spike
        assert json_of(product.cli("purge", "--json"))["captures"] == 6
        assert not any(prompt.encode() in path.read_bytes() for path in files_of(product))
        assert "no incident or capture has the id" in product.cli("report", "nonsense").stderr


def test_one_setting_keeps_no_text(engine):
    with Product(engine.url, config={"captures": {"keep_text": False}}) as product:
        http.post(
            product.url + CHAT, json=WITH_TOOLS | {"simulate": {"content": "Secret <tool_call>"}}
        )
        product.wait_metric("captures_total", 1)
        assert not any(
            text in path.read_bytes()
            for path in files_of(product)
            for text in (b"Hello", b"Secret")
        )


def test_a_start_with_other_flags_begins_an_epoch_that_says_what_changed():
    def epochs():
        with Store.open(product.state_dir) as store:
            return [epoch for epoch in store.epochs() if epoch.version]

    with Simulator() as engine, Product(engine.url) as product:
        wait_for(epochs)
        engine.stop()
        product.wait_state("down")
        engine.command += ["--server-info", '{"disable_overlap_schedule": true}']
        engine.start()
        wait_for(lambda: len(epochs()) == 2)
        assert "disable_overlap_schedule: false → true" in product.cli("compare").stdout


def test_doctor_gives_a_fix_for_each_finding():
    flags = {
        "tool_call_parser": "deepseekv32",
        "enable_hierarchical_cache": True,
        "enable_metrics": False,
    }
    with Simulator("--server-info", json.dumps(flags), "--faults", '{"bad_share": 1}') as engine:
        done = cli(
            "doctor", "--upstream", engine.url, "--restart-command", "/no/such/hook", "--json"
        )
    checks = {check["name"]: check for check in json_of(done)["checks"]}
    levels = {name: check["level"] for name, check in checks.items()}
    assert done.returncode == 1 and "deepseekv4" in checks["tool_call_parser"]["fix"]
    assert {name for name in levels if levels[name] == "error"} == {
        "tool_call_parser",
        "tool_call_whole",
        "tool_call_streamed",
        "restart",
    }
    assert (levels["metrics"], levels["receivers"]) == ("warning", "warning") and checks[
        "hierarchical_cache_corruption"
    ]["sources"]
    assert all(check["fix"] for check in checks.values() if check["level"] not in ("ok", "skipped"))


def test_test_page_tries_every_receiver(tmp_path):
    with Receiver() as good, Receiver(default=500) as bad:
        (tmp_path / "c.yaml").write_text(
            json.dumps({"paging": {"receivers": [{"type": "slack", "url": f"{bad.url}/secret"}]}})
        )
        done = cli("test-page", "--config", tmp_path / "c.yaml", "--webhook", good.url)
    assert (done.returncode, done.stdout) == (1, "slack: error: HTTP 500\nwebhook: ok\n")
    assert [page["status"] for page in good.pages("test")] == ["firing", "resolved"]


@pytest.mark.parametrize(
    "command",
    [["incidents"], ["report", "x"], ["compare"], ["mark", "x"], ["purge"], ["replay", "x"]],
)
def test_a_missing_store_gets_one_clear_line(tmp_path, command):
    done = cli(*command, "--state-dir", tmp_path)
    assert (
        done.returncode == 2 and done.stderr.count("\n") == 1 and "there is no store" in done.stderr
    )
