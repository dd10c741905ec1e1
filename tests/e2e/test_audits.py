"""Audits in a running watchdog, and the commands that go with them, on the simulator."""

import itertools
import json
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.clients import CHAT, http
from support.product import Product, cli
from support.real_router import NEEDS_ROUTER, RealRouter
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow

ALONE = {"integrity": {"enabled": False, "audit": True, "interval": 0.05, "token_floor": 10**7}}
ON_REQUEST = {"integrity": {"enabled": False, "audit": True, "interval": 3600}}
SECRET = "the-vault-is-behind-the-mirror"
RIGHT = " ".join(["It is right."] + [f"So is number {n}." for n in range(8)])
_numbers = itertools.count()


class Conversation:
    def __init__(self, url, **fields):
        self.url, self.fields, self.name = url, fields, f"talk-{next(_numbers)}"
        self.messages = [{"role": "system", "content": f"{self.name} {SECRET} {'word ' * 100}"}]
        self.ask()

    def ask(self):
        """Returns the request's id, and whether the answer was right."""
        request_id = f"{self.name}-{len(self.messages)}"
        self.messages.append({"role": "user", "content": f"Question {request_id}?"})
        body = {
            "messages": self.messages,
            "simulate": {"content": RIGHT, "if_stale": "It is wrong."},
        }
        reply = http.post(
            self.url + CHAT, json=body | self.fields, headers={"X-Request-Id": request_id}
        )
        self.messages.append(reply.json()["choices"][0]["message"])
        return request_id, self.messages[-1]["content"] == RIGHT


def audit(product, *words):
    done = wait_for(lambda: (d := product.cli("audit", *words, "--json")).stdout and d)
    return done.returncode, json.loads(done.stdout)["outcome"]


def until_paged(url, receiver, **fields):
    """Returns the page, and the ids of the wrong answers."""
    wrong = []

    def talk():
        request_id, is_right = Conversation(url, **fields).ask()
        wrong.extend([] if is_right else [request_id])
        return receiver.pages()

    wait_for(talk, 60, "a page")
    return receiver.wait_for_page("corruption"), wrong


def test_an_operator_meets_a_stale_cache_and_stops_the_damage():
    with (
        Simulator("--tokenize") as engine,
        Receiver() as receiver,
        Product(engine.url, "--webhook", receiver.url, config=ALONE) as product,
    ):
        product.wait_state("healthy")
        assert product.cli("pause").returncode == 0
        engine.set(stale_share=0.3)
        page, wrong = until_paged(product.url, receiver, user="=alice")
        assert page["reason_code"] == "cache" and product.status()["quality"]["bad"] == 0

        status, doctor = product.cli("status"), product.cli("doctor", "--admin", product.admin_url)
        assert (status.returncode, doctor.returncode) == (1, 1)
        assert status.stdout.startswith("sglang: corrupt.") and "healthy" not in status.stdout
        assert (
            doctor.stdout.startswith("error") and "wrong answers" in doctor.stdout.splitlines()[0]
        )
        for by in "epoch", "cached":
            assert product.cli("compare", "--by", by).stdout.startswith("corrupt: Engine sglang is")

        commands = [line.partition(": ")[2] for line in page["next_step"].splitlines()]
        remedy, affected, report = (shlex.split(line)[1:] for line in commands)
        listed = json.loads(cli(*affected, "--json").stdout)["responses"]
        assert set(wrong) <= {each["request_id"] for each in listed} and all(
            e["response_id"] for e in listed
        )
        assert all(each in cli(*affected).stdout for each in wrong[:1])
        assert "remedy flush_cache" in cli(*report).stdout

        replayed = product.cli("replay", page["id"], "--concurrency", "1", "-n", "20", "--json")
        assert (
            replayed.returncode == 1
            and "Audits found a fault" in json.loads(replayed.stdout)["audits"]
        )

        assert "bypass the cache" in cli(*remedy).stdout
        assert all(Conversation(product.url).ask()[1] for _ in range(20))
        assert product.cli("remedy", "Bypass-Cache", "--undo").returncode == 0
        assert "not in force" in product.cli("remedy", "bypass_cache", "--undo").stderr
        assert product.cli("remedy", "flush_cache").stdout == "Flushed the engine's cache.\n"

        stored = b"".join(
            path.read_bytes() for path in product.state_dir.rglob("*") if path.is_file()
        )
        seen = (
            product.log() + json.dumps(receiver.pages()) + product.request("GET", "/metrics").text
        )
        assert SECRET.encode() not in stored and SECRET not in seen


def test_a_remedy_by_hand_needs_no_incident_and_ends_in_its_time():
    with Simulator() as engine, Product(engine.url) as product:
        product.wait_state("healthy")
        assert "capped at 3" in product.cli("remedy", "cap_concurrency", "--limit", 3).stdout
        assert product.cli("remedy", "bypass_cache", "--for", "2s").returncode == 0
        wait_for(lambda: not product.status()["relay"]["bypasses_cache"])
        assert product.status()["relay"]["cap"] == 3
        for words in ["restart"], ["flush_cache", "--for", "1m"], ["bypass_cache", "--for", "9d"]:
            assert product.cli("remedy", *words).returncode == 2


def test_a_spoilt_conversation_is_computed_anew_once_and_only_in_repair_mode():
    for mode, mended in ("observe", False), ("repair", True):
        with (
            Simulator("--tokenize") as engine,
            Product(engine.url, "--mode", mode, config=ON_REQUEST) as product,
        ):
            product.wait_state("healthy")
            spoilt, other = Conversation(product.url, cache_salt="a"), Conversation(product.url)
            engine.set(stale_share=1)
            request_id, _ = spoilt.ask()
            engine.set(stale_share=0)
            assert audit(product, request_id) == (1, "cache")
            assert audit(product, other.ask()[0]) == (0, "model")
            assert [spoilt.ask()[1], spoilt.ask()[1], other.ask()[1]] == [mended, mended, True]
            anew, cached, untouched = engine.requests()[-3:]
            assert (
                anew["body"]["cache_salt"] == cached["body"]["cache_salt"]
                and cached["cached_tokens"]
            )
            assert (anew["body"]["cache_salt"] != "a") is mended and "cache_salt" not in untouched[
                "body"
            ]


def test_a_saved_response_is_audited_without_a_watchdog(tmp_path):
    with Simulator("--tokenize") as engine:
        talk = Conversation(engine.url)
        engine.set(stale_share=1)
        talk.ask()
        engine.set(stale_share=0)
        (request := tmp_path / "request.json").write_text(
            json.dumps({"messages": talk.messages[:-1]})
        )
        (response := tmp_path / "response.json").write_text(
            json.dumps(talk.messages[-1]), "utf-8-sig"
        )
        done = cli("audit", response, "--request", request, "--upstream", engine.url)
        assert done.returncode == 1 and "spoilt KV cache" in done.stdout
        assert "--request" in cli("audit", response, "--upstream", engine.url).stderr


@pytest.mark.parametrize(
    ("faults", "outcome", "step"),
    [({}, "model", "will not help"), ({"torn_transfer_share": 1}, "decode", "")],
)
def test_a_spike_s_page_says_whose_fault_it_is(faults, outcome, step):
    with Simulator("--tokenize") as engine, Product(engine.url, config=ALONE) as product:
        product.wait_state("healthy")
        engine.set(**faults)

        def audited_spike():
            Conversation(product.url, simulate="decay", tools=[{"function": {"name": "search"}}])
            return [each for each in product.incidents() if "audit" in each["figures"]]

        [spike] = wait_for(audited_spike, 60)
        assert spike["figures"]["audit"] == outcome and step in spike["summary"]
        assert "KV cache" not in spike["summary"]


def test_what_cannot_be_audited_is_counted():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    with Simulator("--tokenize") as engine, Product(engine.url, config=ALONE) as product:
        product.wait_state("healthy")
        Conversation(product.url, messages=[image])
        product.wait_metric("turns_not_audited_total", 1, reason="media")
    with Simulator() as engine, Product(engine.url, config=ALONE) as product:
        product.wait_state("healthy")
        Conversation(product.url)
        assert "404" in wait_for(lambda: product.status()["integrity"]["audits_unavailable"])
        assert "not audited" in product.cli("doctor", "--admin", product.admin_url).stdout


def test_probes_that_never_hit_the_cache_are_a_warning():
    config = {"integrity": {"interval": 0.05, "token_floor": 10**7}}
    with Simulator() as engine, Product(engine.url, config=config) as product:
        engine.set(loses_cache=True)
        wait_for(lambda: product.status()["integrity"]["warning"])
        checks = json.loads(product.cli("doctor", "--admin", product.admin_url, "--json").stdout)
        assert [c["level"] for c in checks["checks"] if c["name"] == "cache_probes"] == ["warning"]
        assert "not checked" in product.cli("status").stdout


@NEEDS_ROUTER
@pytest.mark.parametrize(
    ("fault", "code", "whose"),
    [
        ({"stale_share": 0.3}, "cache", "prefill"),
        ({"torn_transfer_share": 1}, "transfer", "router"),
    ],
)
def test_a_watched_pair_is_audited_at_its_prefill_server(fault, code, whose):
    halves = (
        Simulator("--tokenize", "--disaggregation-mode", role) for role in ("prefill", "decode")
    )
    with (
        next(halves) as prefill,
        next(halves) as decode,
        Receiver() as receiver,
        RealRouter.before_pair(prefill.url, decode.url) as router,
    ):
        listen, urls = (
            f"127.0.0.1:{free_port()}",
            {"prefill": prefill.url, "decode": decode.url},
        )
        engines = [{"name": name, "role": name, "upstream": url} for name, url in urls.items()]
        engines.append(
            {"name": "router", "role": "router", "upstream": router.url, "listen": listen}
        )
        with Product(
            None, "--webhook", receiver.url, config=ALONE | {"engines": engines}
        ) as product:
            product.wait_state("healthy", name="router")
            prefill.set(**fault)
            page, _ = until_paged(f"http://{listen}", receiver)
            assert (page["reason_code"], page["engine"]) == (code, whose)
            assert decode.integrity_probes() == [] and len(product.incidents()) == 1
            assert json.loads(product.cli("affected", page["id"], "--json").stdout)["responses"]


@NEEDS_ROUTER
def test_a_prompt_is_sent_to_no_replica_that_may_not_have_had_it():
    with (
        Simulator("--tokenize") as one,
        Simulator("--tokenize") as other,
        RealRouter.before_replicas(one.url, other.url) as router,
        Product(router.url, config=ALONE | {"role": "router"}) as product,
    ):
        product.wait_state("healthy")
        Conversation(product.url).ask()
        product.wait_metric("turns_not_audited_total", 1, reason="several_engines")
        assert one.calls("/v1/tokenize") == other.calls("/v1/tokenize") == []


def test_a_turn_is_audited_once_and_a_flush_leaves_nothing_to_show():
    with Simulator("--tokenize") as engine, Product(engine.url, config=ON_REQUEST) as product:
        product.wait_state("healthy")
        one, other = Conversation(product.url), Conversation(product.url)
        assert audit(product, f"{one.name}-1")[0] == 0
        engine.set(stale_share=1)
        (first, _), (second, _) = one.ask(), other.ask()
        engine.set(stale_share=0, first_token_delay=0.02)
        wait_for(lambda: product.metric("responses_total") == 4)
        assert product.cli("remedy", "flush_cache").returncode == 0
        other.ask()
        with ThreadPoolExecutor(4) as pool:
            answers = list(
                pool.map(lambda _: product.post(f"/api/audit?id={first}").json(), range(4))
            )
        assert {each.get("outcome") for each in answers} == {"unknown"}, answers
        assert product.metric("audits_total", outcome="unknown") == 1
        assert audit(product, second) == (2, "unknown")
        assert product.cli("audit", "x" * 300).returncode == 2
        for _ in range(2):
            http.post(
                product.url + CHAT,
                json={"messages": one.messages[:2]},
                headers={"X-Request-Id": "a"},
            )
        wait_for(lambda: "several responses" in product.cli("audit", "a").stderr)


def test_switching_audits_off_does_not_say_that_their_fault_has_gone():
    config = {"integrity": ALONE["integrity"] | {"enabled": True}}
    with (
        Simulator("--tokenize") as engine,
        Receiver() as receiver,
        Product(engine.url, "--webhook", receiver.url, config=config) as product,
    ):
        product.wait_state("healthy")
        engine.set(stale_share=0.5, stale_above=9000)
        long = [{"role": "system", "content": "word " * 9000}, {"role": "user", "content": "Why?"}]
        until_paged(product.url, receiver, messages=long)
        product.config_file.write_text(
            json.dumps({"integrity": config["integrity"] | {"audit": False}})
        )
        product.process.send_signal(signal.SIGHUP)
        assert "may remain" in receiver.wait_for_page("corruption", "resolved")["summary"]
