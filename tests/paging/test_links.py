"""Where a page leads, and how the pages of two replicas with one name differ."""

import json
import socket
from pathlib import Path

import pytest

from sglang_watchdog.paging.delivery import FORMATS
from sglang_watchdog.paging.page import page_for
from sglang_watchdog.paging.settings import ReceiverSettings
from sglang_watchdog.service.config.model import Config
from sglang_watchdog.store.records import Incident, IncidentKind, Severity, new_id


@pytest.fixture
def page_from(monkeypatch):
    def make(host="gpu-1", **config):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        engines = [{"upstream": "http://127.0.0.1:30000"}]
        settings = Config.model_validate({"engines": engines, **config}).all_paging
        incident = Incident(
            id=new_id("inc"),
            kind=IncidentKind.WEDGE,
            engine="sglang",
            severity=Severity.CRITICAL,
            summary="Engine sglang is wedged.",
            reason="No token comes.",
            reason_code="no_progress",
            action="It is restarted.",
            figures={},
            began_at=1.0,
            opened_at=1.0,
        )
        return page_for(incident, [incident], settings, Path("/state"))

    return make


def body_for(kind, page):
    key = {"routing_key": "k"} if kind == "pagerduty" else {}
    receiver = ReceiverSettings(type=kind, url="http://127.0.0.1:1", **key)
    settings = Config(engines=[{}]).paging
    return json.loads(FORMATS[kind](page, receiver, settings, 2.0).body)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("config", "base"),
    [
        ({}, "http://127.0.0.1:30081"),
        ({"admin": "[::1]:81"}, "http://[::1]:81"),
        ({"admin": "0.0.0.0:81"}, "http://gpu-1:81"),
        ({"admin": "[::]:81"}, "http://gpu-1:81"),
        ({"admin": "inner.test:81"}, "http://inner.test:81"),
        ({"paging": {"status_url": "https://ops.test/gpu-1"}}, "https://ops.test/gpu-1"),
        ({"paging": {"status_url": "https://ops.test/gpu-1/#/"}}, "https://ops.test/gpu-1"),
    ],
)
def test_every_receiver_links_to_the_incident_and_the_runbook(page_from, kind, config, base):
    page = page_from(**config)
    text = json.dumps(body_for(kind, page))
    assert f"{base}/#/incidents/{page.incident}" in text and f"{base}/runbook#wedge" in text


@pytest.mark.parametrize("runbook", ["https://wiki.test/run?book=1", "docs/runbook.md"])
def test_a_runbook_of_ones_own_is_kept(page_from, runbook):
    assert page_from(paging={"runbook_url": runbook}).runbook == f"{runbook}#wedge"


def test_a_port_that_the_system_chooses_gives_no_link(page_from):
    assert page_from(admin="127.0.0.1:0").links == {"Runbook": "docs/runbook.md#wedge"}


@pytest.mark.parametrize(
    ("kind", "identity", "shown"),
    [
        ("webhook", lambda body: body["id"], lambda body: body["host"]),
        ("pagerduty", lambda body: body["dedup_key"], lambda body: body["payload"]["summary"]),
        ("slack", lambda body: body["blocks"][-1], lambda body: body["text"]),
        (
            "alertmanager",
            lambda body: body[0]["labels"],
            lambda body: body[0]["labels"]["instance"],
        ),
    ],
)
def test_replicas_with_one_name_stay_apart(page_from, kind, identity, shown):
    first, beside, elsewhere = (
        body_for(kind, page)
        for page in (page_from(), page_from(admin="30082"), page_from(host="gpu-2"))
    )
    assert identity(beside) != identity(first) != identity(elsewhere)
    assert "gpu-1" in shown(first) and "gpu-2" in shown(elsewhere)
    assert ":30082/" in json.dumps(beside)
