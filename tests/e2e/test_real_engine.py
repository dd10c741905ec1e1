"""The product in front of real SGLang on a CPU: `pytest -m engine`."""

import json
import signal
import time

import pytest

from support.clients import CHAT, READ, ask_chat, block, dsml, http, openai_client
from support.greedy_traffic import STORIES, GreedyTraffic
from support.product import Product
from support.real_engine import ENGINE_TEST, MODEL, RELEASE, START_LIMIT, reserved_engine
from support.receiver import Receiver
from support.waiting import wait_for

pytestmark = ENGINE_TEST
ASK = {"model": MODEL, "messages": [{"role": "user", "content": "Name a fruit."}], "max_tokens": 3}
ENDLESS = ASK | {"max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
CONFIG = {
    "recovery": {"min_interval": 0, "max_restarts": 20},
    "relay": {"hold_for": "15m"},
    "spikes": {"enabled": False},
}


class Rig:
    def __init__(self, engine, product, pager):
        self.engine, self.product, self.pager = engine, product, pager
        self.client = openai_client(product.url, timeout=START_LIMIT)

    def ready(self):
        def settled():
            status = self.product.status()
            known = any("scheduler" in p["name"] for p in status["evidence"]["processes"])
            return status["state"] == "healthy" and known and not status["recovery"]["restarting"]

        wait_for(settled, START_LIMIT, "a healthy engine")
        self.pager.requests.clear()
        return self

    def begun_stream(self):
        stream = self.client.chat.completions.create(**ENDLESS)
        next(chunk for chunk in stream if chunk.choices and chunk.choices[0].delta.content)
        return stream

    def inject_fault(self, name, number, kind="wedge", meanwhile=lambda: None):
        """Signal one of the engine's processes, and return the page that follows."""
        self.old = self.engine.processes()
        self.engine.process(name).send_signal(number)
        began = time.monotonic()
        meanwhile()
        page = self.pager.wait_for_page(kind)
        print(f"\n{name}, after {time.monotonic() - began:.1f} s: {page['summary']}")
        return page

    def assert_replaced(self, kind="wedge"):
        self.pager.wait_for_page(kind, "resolved", START_LIMIT)
        assert not [process for process in self.old if process.is_running()]
        assert self.client.chat.completions.create(**ASK).choices[0].finish_reason

    def outlive_fault(self, number):
        """Signal a rank under traffic, which must see only a pause. Return the one page."""

        def continued():
            return self.product.metric("stream_continuations_total", outcome="continued")

        before = continued()
        with GreedyTraffic(self.client) as traffic:
            traffic.open_streams()
            traffic.ask()
            page = self.inject_fault("scheduler_TP1", number, meanwhile=traffic.ask)
            traffic.ask()
            wait_for(lambda: self.product.status()["state"] == "starting", 120, "the restart")
            traffic.ask()
            traffic.assert_nothing_lost()
        self.assert_replaced()
        assert continued() >= before + len(STORIES)
        assert self.pager.pages(status="firing") == [page]
        return page

    def forced(self, text, stream, **more):
        """Make the model write this text, so that the real parser gets it."""
        request = ASK | {
            "tools": [READ],
            "max_tokens": 300,
            "ebnf": f"root ::= {json.dumps(text, ensure_ascii=False)}",
        }
        return ask_chat(self.product.url, request | more, stream)


def running(*arguments):
    with (
        reserved_engine(*arguments) as engine,
        Receiver() as pager,
        Product(
            None, "--webhook", pager.url, "--mode", "repair", config=CONFIG, command=engine.command
        ) as product,
    ):
        yield Rig(engine, product, pager)
        product.stop()
        wait_for(lambda: not engine.processes(), 30, "the engine to end with the watchdog")


class TestTwoTensorParallelRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls):
        yield from running()

    @pytest.fixture
    def rig(self, started):
        return started.ready()

    def test_all_five_formats_are_inspected(self, rig):
        requests = {
            CHAT: ASK,
            "/v1/messages": ASK,
            "/v1/completions": {"model": MODEL, "prompt": "The sky is", "max_tokens": 3},
            "/generate": {"text": "The sky is", "sampling_params": {"max_new_tokens": 3}},
            "/v1/responses": {"model": MODEL, "input": "Name a fruit.", "max_output_tokens": 5},
        }
        before = rig.product.metric("responses_total")
        for path, request in requests.items():
            for stream in (False, True):
                http.post(
                    rig.product.url + path, json=request | {"stream": stream}
                ).raise_for_status()
        assert rig.product.wait_metric("responses_total", before + 10) == before + 10
        assert rig.product.metric("responses_not_inspected_total") == 0

    def test_a_stopped_rank_is_named_when_idle(self, rig):
        page = rig.inject_fault("scheduler_TP1", signal.SIGSTOP)
        assert "scheduler_TP1 is stopped" in page["summary"]
        rig.assert_replaced()

    def test_requests_and_streams_outlive_a_stopped_rank(self, rig):
        assert "scheduler_TP1" in rig.outlive_fault(signal.SIGSTOP)["summary"]

    def test_ranks_out_of_step_are_proven_and_cost_no_request_and_no_stream(self, rig):
        page = rig.outlive_fault(signal.SIGUSR2)
        assert page["reason_code"] == "ranks_out_of_step"
        assert "TP0 waits in all_reduce (run_batch)" in page["summary"]
        assert "TP1 waits in broadcast (recv_requests)" in page["summary"]
        report = rig.product.cli("report", page["id"]).stdout
        assert "broadcast_pyobj" in report and RELEASE in report

    def test_a_stopped_detokenizer_is_named_under_a_stream(self, rig):
        with rig.begun_stream():
            assert (
                "detokenizer is stopped"
                in rig.inject_fault("detokenizer", signal.SIGSTOP)["summary"]
            )
        rig.assert_replaced()

    def test_a_killed_rank_is_named(self, rig):
        rig.old = rig.engine.processes()
        rig.engine.process("scheduler_TP1").kill()
        page = wait_for(lambda: rig.pager.pages(status="firing"), 60)[0]
        assert "scheduler_TP1" in page["summary"]
        rig.assert_replaced(page["kind"])


class TestTwoDataParallelRanks:
    @pytest.fixture
    def rig(self):
        yield from running("--tp", "1", "--dp", "2")

    def test_one_stopped_rank_is_named_while_the_other_serves(self, rig):
        rig.ready()
        pinned = ENDLESS | {
            "max_tokens": 60,
            "extra_body": {"ignore_eos": True, "routed_dp_rank": 0},
        }
        stream = rig.client.chat.completions.create(**pinned)
        page = rig.inject_fault("scheduler_DP1", signal.SIGSTOP)
        assert "partly wedged: DP rank 1 of 2: scheduler_DP1 is stopped" in page["summary"]
        assert [chunk for chunk in stream if chunk.choices][-1].choices[0].finish_reason == "length"
        rig.assert_replaced()


class TestTheRealParser:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls):
        yield from running("--tp", "1", "--sleep-on-idle", "--tool-call-parser", "deepseekv32")

    @pytest.fixture
    def rig(self, started):
        return started.ready()

    GOOD = block(dsml("read", path="a")).replace("tool_calls", "function_calls")
    CALL = ({"name": "read", "arguments": {"path": "a"}},)

    @pytest.mark.parametrize(
        ("text", "stream", "verdict", "calls"),
        [
            (GOOD, True, "clean", CALL),
            (block(dsml("read", path="a")), True, "leak", CALL),
            (GOOD.replace("｜", "|"), False, "leak", CALL),
            (GOOD.replace("read", "nope"), True, "broken_call", ()),
            (GOOD[:70], False, "swallowed", ()),
        ],
        ids=["parsed", "wrong wrapper", "ascii bars", "undeclared", "truncated"],
    )
    def test_its_output_is_judged_and_repaired(self, rig, text, stream, verdict, calls):
        before = rig.product.metric("responses_total", verdict=verdict)
        retried = rig.product.metric("repairs_total", action="retry", outcome="bad_again")
        turn = rig.forced(text, stream)
        assert (tuple(turn.calls), turn.content.strip()) == (calls, "")
        assert rig.product.wait_metric("responses_total", before + 1, verdict=verdict) == before + 1
        # The grammar forces the same text again, so this shows that the salted retry was accepted.
        assert rig.product.metric(
            "repairs_total", action="retry", outcome="bad_again"
        ) == retried + (not calls)

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_call_that_is_only_talked_about_stays_text(self, rig, stream):
        call = '<tool_call>{"name": "read", "arguments": {"path": "a"}}</tool_call>'
        turn = rig.forced(text := f'I could send "{call}" but will not.', stream)
        assert (turn.calls, turn.content) == ([], text)

    def test_a_clean_stream_with_logprobs_and_usage_keeps_every_event(self, rig):
        request = ASK | {"stream": True, "logprobs": True, "max_tokens": 30, "temperature": 0}
        request |= {"ebnf": 'root ::= "If a <top> | b [0] holds."', "tools": [READ]}
        request["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}

        def events(url):
            lines = http.post(url + CHAT, json=request, timeout=300).text.split("\n")
            chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
            return [
                (
                    choice["delta"],
                    bool(choice["logprobs"]),
                    (chunk.get("usage") or {}).get("completion_tokens"),
                )
                for chunk in chunks
                for choice in chunk["choices"]
            ]

        direct = events(rig.engine.url)
        assert events(rig.product.url) == direct and any(has for _, has, _ in direct)

    def test_report_and_replay_use_a_real_capture(self, rig):
        rig.forced("Done.</｜DSML｜invoke>", False)
        capture = wait_for(lambda: rig.product.get("/api/captures")["captures"])[0]["id"]
        assert "deepseekv32" in rig.product.cli("report", capture).stdout
        replayed = rig.product.cli(
            "replay", capture, "--concurrency", "2", "-n", "2", "--json", timeout=600
        )
        assert [
            (row["bad"], row["total"]) for row in json.loads(replayed.stdout)["conditions"]
        ] == [(2, 2)] * 2

    def test_doctor_catches_the_wrong_parser(self, rig):
        done = rig.product.cli(
            "doctor", "--upstream", rig.engine.url, "--timeout", "5m", "--json", timeout=700
        )
        checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
        assert (done.returncode, checks["tool_call_parser"]["level"]) == (1, "error")
        assert checks["stacks"]["level"] == "ok"
