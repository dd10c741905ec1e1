"""How often repair holds real text as a suspect repeat: pieces of files, streamed as answers."""

import argparse
import json
import random
from pathlib import Path

from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.judging.observer import Judge
from sglang_watchdog.repair.selection import make_repairer
from sglang_watchdog.wire.routes import ApiFormat
from support.clients import WITH_TOOLS
from support.judging import DONE, ROLE, event, pieces

from .false_alarms import KINDS, pieces_of

EVENT_SIZE = 4
JUDGE, REQUEST = Judge(InspectionSettings()), json.dumps(WITH_TOOLS).encode()


def delays(text):
    """For each event that comes later than without continuation, by how many events it does.

    Returns None if the text has a finding, and so is not clean.
    """
    frames = [ROLE, *(event({"content": piece}) for piece in pieces(text, [EVENT_SIZE]))]
    frames.append(event(finish="stop") + DONE)
    sent_at = []
    for continues in False, True:
        repairer = make_repairer(JUDGE, ApiFormat.CHAT, REQUEST, "text/event-stream")
        if continues:
            repairer.allow_continuation(lambda _: False)
        sent = [repairer.feed(frame) for frame in frames]
        sent[-1] += repairer.end(complete=True, may_retry=lambda: False).data
        if repairer.judgement.bad:
            return None
        assert b"".join(sent) == b"".join(frames)
        sent_at.append([at for at, data in enumerate(sent) for _ in range(data.count(b"\n\n"))])
    return [later - usual for usual, later in zip(*sent_at, strict=True) if later > usual]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--each", type=int, default=1000, help="pieces of each kind")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    paths = sorted(path for folder in options.folders for path in folder.rglob("*.*"))
    for kind, ends in KINDS.items():
        files = [path for path in paths if path.suffix in ends]
        texts = [text for _, text in pieces_of(files, options.each if files else 0, rng)]
        clean = [(len(text), found) for text in texts if (found := delays(text)) is not None]
        held = [found for _, found in clean if found]
        print(
            f"{kind}: {len(held)} of {len(clean)} clean pieces were held, "
            f"{EVENT_SIZE * sum(map(len, held))} of {sum(size for size, _ in clean)} characters; "
            f"the longest hold was {EVENT_SIZE * max(map(max, held), default=0)} characters"
        )


if __name__ == "__main__":
    main()
