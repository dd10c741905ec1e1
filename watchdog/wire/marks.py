"""The headers with which the watchdog marks its own requests.

SGLang's router passes on a header whose name begins with `x-request-id-`, and drops the others.

Any client can send these names. So by itself a mark changes only how its own request is served.
It keeps a response from being judged, or out of a remedy, only if its value is a proof: a keyed
hash of a secret that the sender shares with the watchdog that receives it.
"""

import hmac
from collections.abc import Iterable, Mapping
from typing import NamedTuple

REPLAY_HEADER = b"x-request-id-watchdog-replay"
"""A probe or a replay. It is not repaired. With a proof, it also counts for no incident."""
CONTINUED_HEADER = b"x-request-id-watchdog-continued"
"""The rest of a turn, which may begin inside a quotation, so only its sender may repair it. With a
proof, it is not judged either."""
MOVED_HEADER = b"x-request-id-watchdog-moved"
"""Sent to a fallback. It is neither held nor moved again, so that no request can circle."""
_MAX_PROOFS = 64


class Proofs:
    """One for each secret that this process knows: a state directory's key, or the admin token."""

    def __init__(self, secrets: Iterable[bytes] = ()) -> None:
        self.use(secrets)

    def use(self, secrets: Iterable[bytes]) -> None:
        purpose = b"sglang-watchdog request marks"
        self._proofs = [hmac.new(each, purpose, "sha256").hexdigest().encode() for each in secrets]
        self.value = b",".join(self._proofs) or b"1"
        """What to send in a mark."""

    def accept(self, value: bytes | None) -> bool:
        given = value.split(b",", _MAX_PROOFS) if value else ()
        return any(hmac.compare_digest(own, each.strip()) for own in self._proofs for each in given)


class Marks(NamedTuple):
    moved: bool = False
    continued: bool = False
    unrepaired: bool = False
    replayed: bool = False
    judged_by_sender: bool = False
    """These last two need a proof."""


_NONE = Marks()
_REPAIR_HEADER = b"x-watchdog-repair"
_ALL = frozenset((REPLAY_HEADER, CONTINUED_HEADER, MOVED_HEADER, _REPAIR_HEADER))


def marks_of(headers: Mapping[bytes, bytes], proofs: Proofs) -> Marks:
    if _ALL.isdisjoint(headers):
        return _NONE
    continued = CONTINUED_HEADER in headers
    repair_off = headers.get(_REPAIR_HEADER, b"").strip().lower() == b"off"
    return Marks(
        moved=MOVED_HEADER in headers,
        continued=continued,
        unrepaired=repair_off or continued or REPLAY_HEADER in headers,
        replayed=proofs.accept(headers.get(REPLAY_HEADER)),
        judged_by_sender=proofs.accept(headers.get(CONTINUED_HEADER)),
    )
