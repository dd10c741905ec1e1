"""The runbook that the admin listener serves."""

import re

from sglang_watchdog.service.admin.runbook import render
from sglang_watchdog.store.records import IncidentKind
from support.references import RUNBOOK, SERVED_RUNBOOK


def test_the_served_runbook_is_the_manuals():
    assert SERVED_RUNBOOK.read_text() == RUNBOOK.read_text(), (
        "run `python -m support.references` in tests/"
    )


def test_every_kind_has_an_anchor_and_every_link_leads_to_one():
    page = render(RUNBOOK.read_text()).partition("<main")[2]
    anchors = {f"#{name}" for name in re.findall(r' id="([^"]+)"', page)}
    assert {f"#{kind}" for kind in IncidentKind} <= anchors
    assert set(re.findall(r'href="(?!http)([^"]+)"', page)) <= anchors
    assert "way to restart it (docs/recovery.md)" in page
