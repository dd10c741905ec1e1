"""`bisect` as a process, launching the simulator."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import uuid

import httpx
import psutil
import pytest

from support.product import COMMAND, Product, cli
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow

FEATURES = shlex.split(
    "--enable-hierarchical-cache --speculative-algorithm EAGLE --speculative-num-steps 3 "
    "--kv-cache-dtype fp8_e4m3 --chat-template v32.jinja --tool-call-parser deepseekv32"
)
WORKLOAD = ("--reproduce", "workload", "--concurrency", "4")
OVERLAP = "disable_overlap_schedule=true"
KEY = "a-key-nobody-may-see"


class Bench:
    """Runs `bisect` with a folder and a port of its own, and knows every process that it starts."""

    def __init__(self, folder):
        self.folder, self.port, self.env = folder, free_port(), {"BISECT_RUN": uuid.uuid4().hex}

    def engine(self, *cures, flags=(), **faults):
        faults = json.dumps(faults or {"bad_share": 0.3})
        cured = [word for cure in cures for word in ("--cured-by", cure)]
        return Simulator("--faults", faults, *cured, *flags, port=self.port).command

    def words(self, options, engine):
        return ["bisect", "--folder", str(self.folder), *map(str, options), "--", *engine]

    def run(self, options, engine):
        done = cli(*self.words(options, engine), env=self.env, timeout=170, input="")
        assert self.left() == []
        return done

    def result(self, options, engine):
        done = self.run([*options, "--json"], engine)
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)
        assert done.returncode == (0 if result["result"] == "found" else 1)
        return result

    def left(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("BISECT_RUN") == self.env["BISECT_RUN"]:
                    found.append(process)
        return found


@pytest.fixture
def bench(tmp_path):
    yield (bench := Bench(tmp_path / "search"))
    for process in bench.left():
        process.kill()


def cures(result):
    return [cure["suspects"] for cure in result["cures"]]


@pytest.mark.parametrize(
    ("hidden", "found"),
    [
        (["enable_hierarchical_cache=false"], [["the hierarchical cache"]]),
        (["disable_radix_cache=true"], [["the prefix cache"]]),
        (["speculative_algorithm=none"], [["speculative decoding"]]),
        (["cuda_graph_backend_decode=disabled"], [["CUDA graphs"]]),
        (["chat_template=none"], [["the chat template"]]),
        (["tool_call_parser=deepseekv4"], [["the tool-call parser"]]),
        ([f"{OVERLAP},kv_cache_dtype=auto"], [["overlap scheduling", "the KV type"]]),
        ([OVERLAP, "kv_cache_dtype=auto"], [["overlap scheduling"], ["the KV type"]]),
    ],
    ids=lambda value: "|".join(value) if isinstance(value[0], str) else "",
)
def test_it_finds_what_is_hidden_among_eight_suspects(bench, hidden, found):
    result = bench.result(WORKLOAD, bench.engine(*hidden, flags=FEATURES))
    assert (result["result"], cures(result), result["untested"]) == ("found", found, {})
    assert len(result["launches"]) <= (8 if len(found) == len(found[0]) == 1 else 12)


@pytest.mark.parametrize(
    ("faults", "method"),
    [({}, "probes"), ({"only_above_concurrency": 2}, "loaded-probes")],
    ids=["idle", "under load"],
)
def test_probes_find_a_cache_that_no_response_betrays(bench, faults, method):
    engine = bench.engine(stale_share=0.3, token_delay=0.0002, **faults)
    result = bench.result(["--concurrency", "8", "--trials", "100"], engine)
    assert (result["method"], cures(result)) == (method, [["the prefix cache"]])
    assert result["cures"][0]["command"] == shlex.join([*engine, "--disable-radix-cache"])


def test_a_mass_cancel_finds_the_flag_behind_a_hang(bench):
    engine = bench.engine(
        OVERLAP, flags=["--disable-radix-cache"], wedge_after_cancels=6, token_delay=0.5
    )
    options = [
        "--reproduce",
        "mass-cancel",
        "--concurrency",
        "4",
        "--trials",
        "3",
        "--timeout",
        "3",
    ]
    result = bench.result(options, engine)
    assert cures(result) == [["overlap scheduling"]]
    assert result["launches"][0]["evidence"] == "the engine stopped answering after 2 rounds"


def test_a_capture_is_what_is_sent(bench, tmp_path):
    state = tmp_path / "state"
    with Simulator() as engine, Product(engine.url, "--keep-prompts", state_dir=state) as product:
        engine.script("loop")
        request = {"model": "m", "messages": [{"role": "user", "content": "private words"}]}
        httpx.post(f"{product.url}/v1/chat/completions", json=request | {"temperature": 1.9})
        [capture] = wait_for(lambda: product.get("/api/captures")["captures"], 30, "a capture")
    engine = bench.engine(OVERLAP, bad_share=0.5, mix={"loop": 1}, only_above_temperature=1.5)
    options = [capture["id"], "--state-dir", tmp_path / "state", "--concurrency", "2"]
    result = bench.result(options, engine)
    assert (result["method"], cures(result)) == ("capture", [["overlap scheduling"]])
    assert "private" not in (bench.folder / "report.md").read_text()


def test_named_suspects_are_searched_and_one_that_cannot_start_gets_no_verdict(bench):
    engine = bench.engine("attention_backend=triton", flags=["--api-key", KEY])
    named = ["--suspect", f"--no-such-token {KEY}", "--suspect", "--attention-backend triton"]
    done = bench.run([*WORKLOAD, *named], engine)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("--api-key '********' --attention-backend triton\n")
    assert (
        "Not tested: with --no-such-token '********', as its launch got no verdict" in done.stdout
    )
    assert "No verdict" in done.stderr and "unrecognized arguments" in done.stderr
    stored = [path.read_text() for path in bench.folder.iterdir()]
    assert len(stored) > 1 and KEY not in "".join([done.stdout, done.stderr, *stored])


def test_it_says_so_when_nothing_fails(bench):
    engine = bench.engine(token_delay=0.001)
    done = bench.run([*WORKLOAD, "--reproduce", "probes", "--trials", "12"], engine)
    assert done.returncode == 1 and "Could not reproduce" in done.stdout
    assert "0 of 12 requests failed" in done.stdout
    assert re.search(r"probes: 0 of 1\d reads failed", done.stdout)


def test_it_says_so_when_no_flag_helps(bench):
    result = bench.result(WORKLOAD, bench.engine())
    assert (result["result"], cures(result), len(result["launches"])) == ("no_flag_helps", [], 4)


def test_a_script_that_drops_the_flags_clears_no_suspect(bench, tmp_path):
    (script := tmp_path / "engine.sh").write_text(shlex.join(bench.engine(OVERLAP)))
    result = bench.result(WORKLOAD, ["sh", str(script), "--port", str(bench.port)])
    assert result["result"] == "nothing_tested"
    assert result["untested"]["overlap scheduling"] == "the engine ignored it"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_the_same_command_resumes(bench, tmp_path, number):
    (script := tmp_path / "engine.sh").write_text('setsid sleep 600 &\nexec "$@"')
    engine = ["sh", str(script), *bench.engine(OVERLAP, flags=["--api-key", KEY])]
    with subprocess.Popen(
        [*COMMAND, *bench.words(WORKLOAD, engine)],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | bench.env,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("Launch 3"))
        wait_for(lambda: any(p.name() == "sleep" for p in bench.left()), 60, "the third launch")
        process.send_signal(number)
        status = process.wait(60)
    if number == signal.SIGKILL:
        wait_for(lambda: not bench.left(), 30, "the engine to end")
    else:
        assert (status, bench.left()) == (128 + number, [])
    assert KEY not in (bench.folder / "progress.json").read_text()
    done = bench.run(WORKLOAD, engine)
    assert "Launch 2" not in done.stderr and "Launch 3" in done.stderr
    assert "The failure depends on overlap scheduling." in done.stdout


def test_the_plan_alone_launches_and_stores_nothing(bench):
    done = bench.run(["--plan"], bench.engine(flags=FEATURES))
    assert done.returncode == 0 and not bench.folder.exists()
    assert "the hierarchical cache: without --enable-hierarchical-cache" in done.stdout


def test_a_port_in_use_is_refused_without_a_request_to_it(bench):
    with socket.create_server(("127.0.0.1", bench.port)) as listener:
        done = bench.run([], bench.engine())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert done.returncode == 2 and "the port is already in use" in done.stderr


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (["no-such-program"], "cannot start no-such-program"),
        ([sys.executable, "-c", "1/0"], "exited with status 1 while starting (ZeroDivisionError"),
        ([sys.executable, "-c", "import time; time.sleep(600)"], "did not serve at"),
    ],
)
def test_a_command_that_does_not_start_is_an_error(bench, program, message):
    done = bench.run(["--start-timeout", "3"], [*program, "--port", str(bench.port)])
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("stored", "message"),
    [("{", "--fresh starts again"), ('\ufeff{"fingerprint": "other"}\r\n', "another command")],
)
def test_progress_that_cannot_be_resumed_is_refused_unless_fresh(bench, stored, message):
    bench.folder.mkdir()
    (bench.folder / "progress.json").write_text(stored)
    assert message in bench.run(["--plan"], bench.engine()).stderr
    assert bench.run(["--plan", "--fresh"], bench.engine()).returncode == 0


def test_with_a_router_the_requests_go_through_it(bench):
    """A relay stands in for the router. It outlives each launch, as a router does."""
    engine = bench.engine(OVERLAP, flags=["--disable-radix-cache"])
    with Product(f"http://127.0.0.1:{bench.port}") as relay:
        result = bench.result([*WORKLOAD, "--router", relay.url], engine)
        relayed = [s.value for s in relay.samples() if s.name.endswith("requests_total")]
    assert cures(result) == [["overlap scheduling"]] and sum(relayed) > 100
