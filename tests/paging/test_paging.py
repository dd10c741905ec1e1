"""Each receiver's format, and the outbox against stand-ins that return 429, 500 and nothing."""

import asyncio
import base64
import contextlib
import hmac
import json
import time

import pytest
from prometheus_client import CollectorRegistry

from sglang_watchdog.common.masking import mask
from sglang_watchdog.common.metrics import Families
from sglang_watchdog.incidents.ledger import Ledger
from sglang_watchdog.paging import outbox
from sglang_watchdog.paging.delivery import parse_retry_after
from sglang_watchdog.paging.page import Page
from sglang_watchdog.paging.settings import PagingSettings
from sglang_watchdog.paging.test_page import try_receivers
from sglang_watchdog.store.reader import Store
from sglang_watchdog.store.records import IncidentKind
from sglang_watchdog.store.writer import StoreWriter
from support.receiver import CLOSE, HANG, Receiver, Reply
from support.waiting import eventually


@contextlib.asynccontextmanager
async def ledger_for(state_dir, *receivers, **more):
    registry = CollectorRegistry()
    writer = StoreWriter(state_dir, Families(registry), lambda: None)
    settings = PagingSettings(receivers=receivers, **more)
    ledger = Ledger(state_dir, (), settings, writer, registry, mask)
    tasks = [asyncio.create_task(work) for work in (writer.run(), ledger.pager.run())]
    yield ledger
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await writer.close(5)


def page(ledger, reason="No token comes.", kind=IncidentKind.WEDGE):
    incident = ledger.open(
        kind,
        "e",
        headline="Engine e is wedged",
        reason=reason,
        reason_code="no_progress",
        action="Restarting e.",
        figures={"proven": True},
    )
    ledger.announce(incident)
    return incident


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["webhook", "alertmanager", "pagerduty", "slack"])
async def test_a_page_and_its_resolve_get_through_429_500_and_silence(tmp_path, monkeypatch, kind):
    waits = []
    monkeypatch.setattr(
        outbox, "back_off", lambda failures, retry_after, _: waits.append(retry_after) or 0
    )
    with Receiver(Reply(429, {"Retry-After": "7"}), 500, HANG, CLOSE) as server:
        receiver = {"type": kind, "url": server.url} | (
            {"routing_key": "k" * 32} if kind == "pagerduty" else {}
        )
        async with ledger_for(tmp_path, receiver, timeout=1) as ledger:
            ledger.resolve(page(ledger), "It serves.")
            await eventually(lambda: len(server.bodies()) >= 2)
    assert waits == [7, 0, 0, 0]
    assert "No token comes" in json.dumps(server.bodies()[0]) and "Restarting e" in json.dumps(
        server.bodies()[0]
    )


def test_back_off_doubles_up_to_a_minute_and_honours_retry_after():
    assert [outbox.back_off(n, 0, 0) for n in (1, 2, 3, 99)] == [1, 2, 4, 60]
    assert outbox.back_off(1, 90, 1) == 90
    assert parse_retry_after("Thu, 01 Jan 1970 00:01:00 GMT", 20) == 40


async def test_a_dead_receiver_delays_no_other_and_routing_holds(tmp_path):
    with Receiver(default=HANG) as dead, Receiver() as live, Receiver() as picky:
        receivers = [
            {"url": dead.url},
            {"url": live.url},
            {"url": picky.url, "min_severity": "critical"},
        ]
        async with ledger_for(tmp_path, *receivers, timeout="1h") as ledger:
            page(ledger, kind=IncidentKind.LEAK_SPIKE)
            page(ledger)
            await eventually(lambda: len(live.pages()) == 2 and picky.pages())
    assert [each["kind"] for each in picky.pages()] == ["wedge"]


async def sent(tmp_path, receiver, reason):
    with Receiver() as server:
        async with ledger_for(tmp_path, receiver | {"url": server.url}) as ledger:
            ledger.resolve(page(ledger, reason), "It serves.")
            await eventually(lambda: len(server.requests) == 2)
    return server.requests


async def test_pagerduty_gets_one_key_and_a_summary_within_its_limit(tmp_path):
    trigger, resolve = (
        r.json
        for r in await sent(tmp_path, {"type": "pagerduty", "routing_key": "k" * 32}, "é " * 2000)
    )
    assert (trigger["event_action"], resolve["event_action"]) == ("trigger", "resolve")
    assert trigger["dedup_key"] == resolve["dedup_key"]
    assert len(trigger["payload"]["summary"].encode()) <= 1024
    assert {"summary", "source", "severity"} <= trigger["payload"].keys()


async def test_no_text_becomes_a_slack_mention(tmp_path):
    first, _ = await sent(tmp_path, {"type": "slack"}, "<!channel> <@U1> @here " * 200)
    assert not any(mention in first.body.decode() for mention in ("<!", "<@", "@here"))


async def test_slacks_limit_holds_for_text_that_escaping_lengthens(tmp_path):
    first, _ = await sent(tmp_path, {"type": "slack"}, "&" * 2000)
    texts = [block["text"]["text"] for block in first.json["blocks"] if "text" in block]
    longest = max(texts, key=len)
    assert 2990 < len(longest) <= 3000 and longest.endswith("&amp;…")


async def test_a_webhook_is_signed_and_holds_no_key(tmp_path):
    first, _ = await sent(
        tmp_path, {"signing_secret": "swordfish"}, "It said --api-key abcdef123456."
    )
    signed = (
        f"{first.headers['webhook-id']}.{first.headers['webhook-timestamp']}.".encode() + first.body
    )
    assert (
        first.headers["webhook-signature"]
        == "v1," + base64.b64encode(hmac.digest(b"swordfish", signed, "sha256")).decode()
    )
    assert b"abcdef123456" not in first.body


async def test_alertmanager_is_reminded_and_the_heartbeat_beats(tmp_path):
    with Receiver() as server, Receiver() as pulse:
        more = {"resend_interval": "50ms", "heartbeat_url": pulse.url, "heartbeat_interval": "50ms"}
        async with ledger_for(
            tmp_path, {"type": "alertmanager", "url": server.url}, **more
        ) as ledger:
            page(ledger)
            await eventually(lambda: len(server.requests) >= 3 and len(pulse.requests) >= 3)
    assert {request.path for request in server.requests} == {"/api/v2/alerts"}
    assert len({json.dumps(body[0]["labels"]) for body in server.bodies()}) == 1


def pagerduty(server, key):
    return {"type": "pagerduty", "url": server.url, "routing_key": key}


def events(server):
    return [(body["dedup_key"], body["event_action"]) for body in server.bodies()]


async def test_pages_that_a_wrong_key_lost_arrive_in_order_once_it_is_corrected(tmp_path):
    with Receiver(default=Reply(400, body=b"Invalid routing key")) as server:
        async with ledger_for(tmp_path, pagerduty(server, "typo")) as ledger:
            ended, lasting = page(ledger), page(ledger)
            ledger.resolve(ended, "It serves.")
            await eventually(lambda: "rejected" in ended.timeline[-1].text and server.requests[2:])
            [status] = ledger.pager.status()
            assert (status["waiting"], status["problem"]) == (3, "HTTP 400 (Invalid routing key)")
            server.default = 202
            ledger.pager.reconfigure(PagingSettings(receivers=[pagerduty(server, "right")]))
            await eventually(lambda: not ledger.pager.status()[0]["waiting"])
            assert ledger.pager.status()[0]["problem"] is None
    assert events(server) == [(ended.id, "trigger"), (lasting.id, "trigger"), (ended.id, "resolve")]
    assert [seen.json["routing_key"] for seen in server.requests] == ["typo"] * 3 + ["right"] * 3


async def test_a_rejected_page_is_stored_for_the_next_start(tmp_path):
    with Receiver(default=400) as server:
        async with ledger_for(tmp_path, pagerduty(server, "typo")) as ledger:
            incident = page(ledger)
            await eventually(lambda: "rejected" in incident.timeline[-1].text)
    with Store.open(tmp_path) as store:
        assert [kept.incident for _, kept in store.outbox(Page)] == [incident.id]


async def test_a_rejected_page_blocks_no_other_and_never_follows_its_resolve(tmp_path):
    with Receiver(400) as server:
        async with ledger_for(tmp_path, pagerduty(server, "one")) as ledger:
            rejected, other = page(ledger), page(ledger)
            await eventually(lambda: "reached" in other.timeline[-1].text)
            assert ledger.pager.status()[0]["problem"] == "HTTP 400"
            ledger.resolve(rejected, "It serves.")
            await eventually(lambda: not ledger.pager.status()[0]["waiting"])
    assert events(server) == [(other.id, "trigger"), (rejected.id, "resolve")]


async def test_rejected_pages_are_dropped_when_their_incident_ended_long_ago(tmp_path):
    with Receiver(default=400) as server:
        async with ledger_for(tmp_path, pagerduty(server, "typo"), retry_for=0) as ledger:
            incident = page(ledger)
            await eventually(lambda: "rejected" in incident.timeline[-1].text)
            ledger.resolve(incident, "It serves.")
            await eventually(lambda: not ledger.pager.status()[0]["waiting"])
    assert len(server.requests) == 2


async def test_a_wall_clock_that_jumps_ahead_drops_no_page(tmp_path, monkeypatch):
    with Receiver(500) as server:
        async with ledger_for(tmp_path, {"url": server.url}) as ledger:
            ledger.resolve(page(ledger), "It serves.")
            await eventually(lambda: server.requests)
            monkeypatch.setattr(time, "time", lambda real=time.time: real() + 40 * 86400)
            await eventually(lambda: not ledger.pager.status()[0]["waiting"])
    assert [body["status"] for body in server.bodies()] == ["firing", "resolved"]


async def test_a_whsec_secret_is_decoded(tmp_path):
    secret = "whsec_" + base64.b64encode(b"\xff key").decode()
    first, _ = await sent(tmp_path, {"signing_secret": secret}, "No token comes.")
    signed = "{webhook-id}.{webhook-timestamp}.".format_map(first.headers).encode() + first.body
    digest = base64.b64decode(first.headers["webhook-signature"].removeprefix("v1,"))
    assert digest == hmac.digest(b"\xff key", signed, "sha256")
    with pytest.raises(ValueError, match="nothing follows whsec_"):
        PagingSettings(receivers=[{"url": "http://127.0.0.1:1", "signing_secret": "whsec_"}])


@pytest.mark.parametrize(("secret", "hinted"), [("swordfish", True), ("whsec_a2V5", False)])
async def test_a_refused_plain_secret_gets_a_hint(secret, hinted):
    with Receiver(default=401) as server:
        settings = PagingSettings(receivers=[{"url": server.url, "signing_secret": secret}])
        problems = await try_receivers(settings, "e")
    assert ("begins with whsec_" in problems["webhook"]) == hinted
