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
_SIGNED = b"sglang-watchdog message "


class Proofs:
    """One for each secret that this process knows: a state directory's key, or the admin token."""

    def __init__(self, secrets: Iterable[bytes] = ()) -> None:
        self.use(secrets)

    def use(self, secrets: Iterable[bytes]) -> None:
        self._secrets = list(secrets)
        self._proofs = self._digests(b"sglang-watchdog request marks")
        self.value = b",".join(self._proofs) or b"1"
        """What to send in a mark."""

    def accept(self, value: bytes | None) -> bool:
        return _any_match(self._proofs, value)

    def sign(self, message: bytes) -> bytes:
        """Unlike a mark's value, a signature is of no use for any other message."""
        return b",".join(self._digests(_SIGNED + message))

    def is_signed(self, message: bytes, signatures: bytes) -> bool:
        return _any_match(self._digests(_SIGNED + message), signatures)

    def _digests(self, text: bytes) -> list[bytes]:
        return [hmac.digest(each, text, "sha256").hex().encode() for each in self._secrets]


def _any_match(digests: list[bytes], value: bytes | None) -> bool:
    given = value.split(b",", _MAX_PROOFS) if value else ()
    return any(hmac.compare_digest(own, each.strip()) for own in digests for each in given)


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
