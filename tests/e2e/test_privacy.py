"""What reaches the disk of a bad response, and how its request can still be sent again."""

import json
import re
import stat
from pathlib import Path

import pytest

from support.clients import CHAT, HELLO, READ, WITH_TOOLS, block, dsml, http
from support.made_up_secrets import AWS_SECRET, PEM_LINES, TOKENS, pem
from support.product import Product, cli
from support.waiting import wait_for

pytestmark = pytest.mark.slow

PRIVATE = "my-private-words"
LEAK = {"content": block(dsml("read", path="the-output"))}
LOOP = {"content": "Let me check. " * 400, "piece": 200, "finish_reason": "length"}
ONCE = "--concurrency", "1", "--cache", "on", "-n", "1"
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": PRIVATE}}
AGENT = WITH_TOOLS | {
    "messages": [
        {"role": "system", "content": PRIVATE},
        {"role": "user", "name": PRIVATE, "content": [{"type": "text", "text": PRIVATE}]},
        {"role": "assistant", "reasoning_content": PRIVATE, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": PRIVATE},
    ],
    "temperature": 0.7,
    "tool_choice": "auto",
    "stop": [PRIVATE],
    "user": PRIVATE,
    "metadata": {PRIVATE: PRIVATE},
    "prediction": {"type": "content", "content": PRIVATE},
    "chat_template_kwargs": {"note": PRIVATE},
}
OTHERS = {
    "/v1/completions": {"model": "simulated", "prompt": PRIVATE, "suffix": PRIVATE},
    "/generate": {"text": PRIVATE, "sampling_params": {"top_p": 0.5, "regex": PRIVATE}},
    "/v1/responses": {"model": "simulated", "input": PRIVATE, "instructions": PRIVATE},
    "/v1/messages": HELLO | {"system": PRIVATE, "max_tokens": 16000},
}


def capture(product, request, path=CHAT):
    """Send a request that gets a bad response, and return the id of its capture."""
    before = product.metric("captures_total")
    http.post(product.url + path, json=request).raise_for_status()
    product.wait_metric("captures_total", before + 1)
    return product.get("/api/captures")["captures"][0]["id"]


def stored(product, name):
    return product.state_dir / "captures" / f"{name}.json"


def on_disk(product):
    files = (path for path in product.state_dir.rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files).decode("latin-1") + product.log()


def test_by_default_a_capture_has_the_tools_and_the_shape_but_no_prompt(engine):
    with Product(engine.url) as product:
        for path, request in OTHERS.items():
            kept = stored(product, capture(product, request | {"simulate": LOOP}, path))
            assert PRIVATE not in on_disk(product)
            assert json.loads(kept.read_text())["shape"]["messages"], path
        engine.script({"tool_calls": [{"name": "undeclared", "arguments": '{"the-output": 1}'}]})
        name = capture(product, AGENT)
        assert PRIVATE not in on_disk(product) and "the-output" in on_disk(product)

        found = json.loads(stored(product, name).read_text())
        assert json.loads(found["tools"]) == {"tools": [READ], "tool_choice": "auto"}
        assert found["sampling"] == {"temperature": 0.7}
        shape = [(m["role"], [p["kind"] for p in m["parts"]]) for m in found["shape"]["messages"]]
        assert shape == [
            ("system", ["text"]),
            ("user", ["text"]),
            ("assistant", ["reasoning", "tool_calls"]),
            ("tool", ["text"]),
        ]
        report = product.cli("report", name).stdout
        assert "tool_calls" in report and "`auto`" in report and PRIVATE not in report
        judged = json.loads(cli("inspect", stored(product, name), "--json").stdout)
        assert judged["responses"][0]["findings"][0]["cause"] == "undeclared_tool"


def test_no_file_can_be_read_by_another_user_even_in_an_open_folder(engine, tmp_path):
    tmp_path.chmod(0o755)
    with Product(engine.url, state_dir=tmp_path) as product:
        product.wait_state("healthy")
        capture(product, WITH_TOOLS | {"simulate": LEAK})
        product.post("/api/pause", json={"reason": "a reason"}).raise_for_status()
    files = [path for path in tmp_path.rglob("*") if path.name != "watchdog.pid"]
    assert [path.name for path in files if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_replay_works_while_the_watchdog_runs_and_then_says_why_not(engine):
    engine.script(LEAK, match=PRIVATE, repeat=True)
    with Product(engine.url, config={"admin_token": "not-given-to-the-commands"}) as product:
        names = [capture(product, AGENT) for _ in range(6)]
        spike = wait_for(product.incidents)[0]["id"]
        where = "--state-dir", product.state_dir
        for name in (names[0], spike):
            done = cli("replay", name, *ONCE, *where)
            assert done.returncode == 1, done.stderr
        assert [each["body"]["messages"] for each in engine.requests()] == [AGENT["messages"]] * 8
        assert PRIVATE in cli("report", spike, "--prompts", *where).stdout
        plan = "bisect", names[0], "--plan", "--reproduce", "capture", *where, "--", *engine.command
        assert cli(*plan).returncode == 0
        assert product.request("GET", f"/api/captures/{names[0]}/request").status_code == 401
        assert PRIVATE not in on_disk(product)

        product.stop()
        for done in (cli("replay", spike, *where), cli(*plan)):
            assert done.returncode == 2 and "not running" in done.stderr
            assert "--keep-prompts" in done.stderr
        report = cli("report", names[0], "--prompts", *where).stdout
        assert "--keep-prompts" in report and "It holds the prompts" not in report
        product.start()
        assert "no longer" in cli("replay", names[0], *where).stderr


def test_only_the_last_requests_are_held_and_purge_ends_that(engine):
    large = WITH_TOOLS | {"simulate": LEAK, "padding": "x" * (7 << 20)}
    with Product(engine.url) as product:
        first, *_, last = [capture(product, large) for _ in range(5)]
        assert product.request("GET", f"/api/captures/{first}/request").status_code == 404
        assert product.get(f"/api/captures/{last}/request") == large
        product.cli("purge")
        assert product.request("GET", f"/api/captures/{last}/request").status_code == 404


def test_with_keep_prompts_the_request_is_stored_without_its_secrets(engine):
    pair = f"{TOKENS['aws id']},{AWS_SECRET}"
    text = "\n".join([PRIVATE, pair, pem(), *TOKENS.values()])
    # The finding's excerpt begins in the middle of the key.
    engine.script({"content": f"{pair} {pem()}\n{LEAK['content']}"}, repeat=True)
    with Product(engine.url, "--keep-prompts") as product:
        name = capture(product, WITH_TOOLS | {"messages": [{"role": "user", "content": text}]})
        product.stop()
        everything = on_disk(product)
        secrets = (AWS_SECRET, *TOKENS.values(), *PEM_LINES)
        assert [secret for secret in secrets if secret[-12:] in everything] == []
        assert product.cli("replay", name, *ONCE).returncode == 1
        assert engine.requests()[-1]["body"]["messages"][0]["content"].startswith(PRIVATE)


def test_capturing_a_large_request_takes_little_more_memory_than_judging_it(engine):
    size = 4 << 20
    text = f"🙂 {TOKENS['github']}\n" + 'print("a line")\n' * (size // 19)
    request = WITH_TOOLS | {"messages": [{"role": "user", "content": text}], "simulate": LOOP}

    def peak(captures, counter):
        with Product(engine.url, config={"captures": captures}) as product:
            http.post(product.url + CHAT, json=request).raise_for_status()
            product.wait_metric(counter, 1)
            status = Path(f"/proc/{product.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    without = peak({"max_size": 0}, "responses_total")
    assert peak({}, "captures_total") < without + 2 * size
    assert peak({"keep_prompts": True}, "captures_total") < without + 5 * size
