"""The status page in Chromium, with three engines in trouble.

alpha fails requests, beta gives bad responses, and gamma is wedged.
"""

import json
import re
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, TOKEN, Fleet, card, overflowing, sign_in
from support.clients import CHAT, WITH_TOOLS, http
from support.product import Product
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.tools
FINE, FAILS = {"content": "Fine."}, {"status": 503, "content": "No."}


@pytest.fixture(scope="module")
def fleet():
    with Fleet(recovery={"restart_after": "2h"}, spikes={"window": "20m"}) as fleet:
        fleet.engines["gamma"].wedge("rank", 1)
        # Two tests add a leak each, and a fifth would open a spike.
        fleet.ask("alpha", "leak", 2)
        fleet.ask("alpha", FINE, 38, 4)
        fleet.ask("beta", FINE, 2)
        fleet.ask("beta", "leak", 8)
        fleet.spike = fleet.incident("beta")
        fleet.ask("beta", "leak", 105, 4)
        fleet.wait_captures("beta", 113)
        fleet.wedge = fleet.incident("gamma")
        yield fleet


@pytest.fixture
def visit(fleet, tab):
    def go(view=""):
        tab.goto(f"{fleet.product.admin_url}/#/{view}")
        return tab

    return go


def resume(fleet):
    fleet.product.post("/api/resume", headers={"Authorization": f"Bearer {TOKEN}"})


def test_the_trouble_comes_first_on_every_view_and_each_fits_a_phone(fleet, tab, visit):
    tab.set_viewport_size(PHONE)
    for view, text in (
        ("", "Latest incidents"),
        ("incidents", "wedge on gamma"),
        (f"incidents/{fleet.spike['id']}", "cap-"),
        (f"incidents/{fleet.wedge['id']}", "Timeline"),
        ("captures", "Older captures"),
        ("compare", "Not enough data"),
        ("compare/all", "95% interval"),
        ("incidents/inc-none", "No incident has that id"),
    ):
        expect(visit(view).locator("main")).to_contain_text(text)
        first = card(tab, "Trouble").get_by_role("listitem").first
        expect(first).to_contain_text("gamma wedged")
        expect(first).to_be_in_viewport(ratio=1)
        assert overflowing(tab) == [], view
    expect(visit().locator(".engine h2")).to_have_text(["gamma", "beta", "alpha"])
    expect(tab).to_have_title("gamma: wedged · sglang-watchdog")


def test_a_spike_shows_on_the_card_and_its_incident_with_current_figures(fleet, visit):
    page, now = visit(), "113 of 115 (98%) responses were bad"
    assert fleet.spike["figures"]["bad"] <= 8
    expect(card(page, "beta")).to_contain_text(now)
    expect(card(page, "beta").locator(".badges")).to_have_text("leak spike")
    expect(card(page, "beta")).not_to_have_class(re.compile("healthy"))
    expect(page.locator(".incident", has_text="on beta")).to_contain_text(now)
    expect(card(visit(f"incidents/{fleet.spike['id']}"), "Summary")).to_contain_text(f"Now: {now}")


def test_an_incident_has_an_address_its_captures_a_report_and_the_runbook(fleet, visit):
    page = visit()
    card(page, "beta").get_by_role("link", name="Incident").click()
    expect(page).to_have_url(f"{fleet.product.admin_url}/#/incidents/{fleet.spike['id']}")
    page.get_by_role("button", name="Write the report").click()
    sign_in(page)
    written = fleet.product.cli("report", fleet.spike["id"]).stdout
    expect(page.locator("pre.report")).to_contain_text(written.partition("\n")[0])
    page.get_by_role("link", name=re.compile(r"All 11\d from that time")).click()
    expect(page.get_by_role("combobox", name="Engine")).to_have_value("beta")
    page.go_back()
    page.get_by_role("link", name="Runbook").click()
    expect(page.locator("h2:target")).to_have_text("leak_spike")
    page.set_viewport_size(PHONE)
    assert overflowing(page) == []


def test_a_wedge_says_how_long_it_has_lasted_and_when_the_restart_comes(fleet, visit):
    line = card(visit(), "Trouble").get_by_role("listitem").first
    expect(line).to_contain_text(re.compile(r"It has lasted \d+ (s|min)\. Restart in \d+ (min|h)"))
    left = fleet.product.status("gamma")["recovery"]["restart_in"]
    wait_for(lambda: fleet.product.status("gamma")["recovery"]["restart_in"] < left)


def test_captures_have_filters_and_pages_and_stay_put(fleet, visit):
    page = visit("captures")
    links, seen = page.get_by_role("link", name="cap-"), []
    for count in (50, 50):
        expect(links).to_have_count(count)
        seen += links.all_inner_texts()
        page.get_by_role("link", name="Older captures").click()
        expect(links.first).not_to_have_text(seen[-count])
    assert len({*seen, *links.all_inner_texts()}) == fleet.product.get("/api/captures")["total"]

    page.get_by_role("combobox", name="Engine").select_option("alpha")
    expect(links).to_have_count(2)
    page.reload()
    expect(links).to_have_count(2)
    links.nth(1).focus()
    focused = links.nth(1).inner_text()
    fleet.ask("alpha", "leak")
    expect(page.get_by_role("button", name="1 newer")).to_be_enabled()
    expect(links.nth(1)).to_have_text(focused)
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(f"/#/captures/{focused}$"))
    page.go_back()
    expect(links).to_have_count(3)
    page.get_by_role("combobox", name="Engine").select_option("beta")
    expect(links).to_have_count(50)
    page.go_back()
    expect(page.get_by_role("combobox", name="Engine")).to_have_value("alpha")


def test_a_complaint_leads_to_its_capture(fleet, visit):
    body, ticket = WITH_TOOLS | {"simulate": "leak"}, "<i>ticket/41</i> & #2"
    answer = http.post(fleet.urls["alpha"] + CHAT, json=body, headers={"X-Request-Id": ticket})
    wait_for(lambda: fleet.product.get("/api/captures", params={"reference": ticket})["total"])
    page = visit("captures")
    for reference, found in ((answer.json()["id"], 1), ("nothing", 0), (ticket, 1)):
        page.get_by_role("searchbox").fill(reference)
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="cap-")).to_have_count(found)
        expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("link", name="cap-").click()
    page.get_by_role("button", name="Enter the token").click()
    sign_in(page)
    expect(page.locator("dl")).to_contain_text(ticket)


def test_a_pause_has_a_time_a_reason_and_an_end_and_survives_a_double_click(fleet, visit):
    page = visit()
    card(page, "gamma").get_by_role("button", name="Pause restarts").dblclick()
    dialog = page.get_by_role("dialog", name="Pause restarts of gamma")
    dialog.get_by_role("combobox").select_option("4 h")
    dialog.get_by_role("textbox", name="Reason").fill("<b>new weights</b>")
    dialog.get_by_role("button", name="Pause").dblclick()
    sign_in(page)
    try:
        expect(card(page, "gamma")).to_contain_text("4 h from now. Reason: <b>new weights</b>")
        ends = time.time() + fleet.product.status("gamma")["recovery"]["paused_for"]
        near = "|".join(f"{datetime.fromtimestamp(ends + s, UTC):%H:%M}" for s in (-5, 5))
        expect(card(page, "gamma")).to_contain_text(re.compile(f"paused until .*({near})"))
        expect(card(page, "Trouble")).not_to_contain_text("Restart in")
        card(page, "gamma").get_by_role("button", name="Change the pause").dblclick()
        expect(dialog).to_be_visible()
        assert fleet.product.status("gamma")["recovery"]["paused"]
        dialog.get_by_role("button", name="Resume now").click()
        expect(card(page, "Trouble")).to_contain_text("Restart in")
    finally:
        resume(fleet)


def test_a_wrong_token_is_called_wrong_and_an_error_is_in_view_until_the_next_try(fleet, visit):
    page = visit()
    page.set_viewport_size(PHONE)
    card(page, "alpha").get_by_role("button", name="Pause restarts").click()
    dialog = page.get_by_role("dialog", name="Pause restarts of alpha")
    dialog.get_by_role("button", name="Pause").click()
    sign_in(page, "not-it")
    asking = page.get_by_role("dialog", name="Admin token")
    expect(asking).to_contain_text("That token is wrong.")
    asking.get_by_role("button", name="Cancel").click()
    expect(dialog.get_by_text("That token is wrong.")).to_be_in_viewport(ratio=1)
    dialog.get_by_role("button", name="Cancel").click()
    card(page, "alpha").get_by_role("button", name="Pause restarts").click()
    expect(dialog.get_by_role("alert", include_hidden=True)).to_be_empty()
    page.keyboard.press("Escape")
    capture = fleet.product.get("/api/captures")["captures"][0]["id"]
    expect(visit(f"captures/{capture}").locator("main")).to_contain_text("That token is wrong.")


def test_failed_requests_are_shown(fleet, visit):
    assert fleet.ask("alpha", FAILS, 4) == [503] * 4
    assert fleet.ask("alpha", FAILS | {"status": 400}) == [400]
    page = visit()
    expect(card(page, "alpha").locator(".badges")).to_contain_text("failing")
    expect(card(page, "alpha")).to_contain_text(re.compile(r"Not in the chart: 4 of \d+ .* failed"))
    expect(card(page, "Trouble")).to_contain_text("engine errors: 4")
    body = WITH_TOOLS | {"stream": True, "simulate": {"content": "a b c d", "error_after": 2}}
    assert http.post(fleet.urls["alpha"] + CHAT, json=body).status_code == 200
    expect(card(page, "alpha")).to_contain_text("engine errors: 5")


def test_a_degraded_engine_is_in_the_banner(fleet, visit):
    def is_degraded():
        fleet.ask("alpha", FAILS, 10)
        return fleet.product.status("alpha")["degradation"]

    wait_for(is_degraded, 60)
    line = card(visit(), "Trouble").get_by_role("listitem").filter(has_text="alpha")
    expect(line).to_contain_text("degraded")
    line.get_by_role("link", name="Incident").click()
    expect(line.page.get_by_role("heading", name="degraded on alpha")).to_be_visible()


def test_the_day_chart_has_dates_and_its_span_is_in_the_address(visit):
    page = visit()
    card(page, "beta").get_by_role("button", name="24 h").click()
    page.reload()
    dated = re.compile(r"^\w{3} \d+, \d\d:\d\d$")
    expect(card(page, "beta").locator("figcaption span")).to_have_text(
        [dated, re.compile("bad"), dated]
    )


def test_the_figures_agree_after_the_watchdog_restarts(fleet, visit):
    page = visit()
    expect(card(page, "beta")).to_be_visible()
    fleet.product.stop()
    expect(page.get_by_text("What is shown below is out of date.")).to_be_in_viewport()
    fleet.product.start()
    fleet.product.wait_state("healthy", name="beta")
    page.reload()
    expect(card(page, "beta").locator(".note.red")).to_contain_text("113 of 115")
    expect(card(page, "beta").locator("dl")).to_contain_text("113 of 115")
    expect(card(page, "beta").get_by_role("img", name="113 bad of 115")).to_be_visible()


@pytest.mark.parametrize(
    ("recovery", "why"),
    [({"dry_run": True}, "Dry run, so no"), ({"max_restarts": 1}, "The restart budget is spent")],
)
def test_no_restart_is_promised_that_will_not_come(tab, tmp_path, recovery, why):
    now = time.time()
    spent = {"attempts": [{"remedy": "restart", "at": now - 900, "ended_at": now - 900}]}
    (tmp_path / "recovery.json").write_text(
        json.dumps({"version": 1, "engines": {"sglang": spent}})
    )
    config = {"recovery": recovery, "restart": {"command": ["true"]}}
    with (
        Simulator() as engine,
        Product(engine.url, "--wedged-after", "2s", config=config, state_dir=tmp_path) as product,
    ):
        product.wait_state("healthy")
        engine.wedge()
        tab.goto(product.admin_url)
        card(tab, "Trouble").get_by_role("link", name="Incident").click()
        expect(card(tab, "Summary")).to_contain_text(f"Last action: {why}")
        expect(card(tab, "Trouble")).to_contain_text(why)
        expect(tab.locator("body")).not_to_contain_text(re.compile("Restart in|is restarted if"))
