"""Which requests the relay salts while a bypass is in force."""

import json

from sglang_watchdog.wire.cache_salt import SALT_HEADER
from sglang_watchdog.wire.marks import REPLAY_HEADER, Proofs
from support.clients import HELLO
from support.raw_engine import reply
from support.relay import Relay


async def test_each_request_gets_its_own_salt_in_the_body_and_for_the_router():
    async with Relay([reply()]) as relay:
        for on in (True, True, False):
            relay.tell(bypass=on)
            await relay.post(HELLO | {"cache_salt": "mine"})
        first, second, after = (json.loads(seen.body)["cache_salt"] for seen in relay.engine.seen)
        assert len({first, second, "mine"}) == 3 and after == "mine"
        assert SALT_HEADER + b": " + first.encode() in relay.engine.seen[0].headers


async def test_probes_and_replays_still_read_the_cache_and_no_client_can_pose_as_one():
    async with Relay([reply()]) as relay:
        relay.tell(bypass=True)
        relay.context.proofs.use([b"a key"])
        salt = "watchdog-" + "0" * 32
        for proof in Proofs([b"a key"]).value, Proofs([b"a guess"]).value, b"":
            await relay.post(headers={REPLAY_HEADER: proof, SALT_HEADER: salt})
        salts = [json.loads(seen.body)["cache_salt"] for seen in relay.engine.seen]
        assert salts[0] == salt and len(set(salts)) == 3
        assert relay.backend.cache_bypass.unsalted == 0


async def test_a_request_that_takes_no_salt_passes_and_is_counted():
    large = HELLO | {"user": "x" * 2_000_000}
    async with Relay([reply()], keep_body=1000) as relay:
        relay.tell(bypass=True)
        await relay.post(large)
        await relay.post(path="/tokenize")
        assert [json.loads(seen.body) for seen in relay.engine.seen] == [large, HELLO]
        assert relay.backend.cache_bypass.unsalted == 1
