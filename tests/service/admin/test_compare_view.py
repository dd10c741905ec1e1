"""The compare view in Chromium. Each test has an engine of its own behind one watchdog."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, Fleet, overflowing
from support.waiting import wait_for

pytestmark = pytest.mark.tools
FINE = {"content": "Fine."}


@pytest.fixture(scope="module")
def fleet():
    with Fleet(spikes={"enabled": False}) as fleet:
        yield fleet


def epochs(fleet, name):
    return fleet.product.get(f"/api/epochs?engine={name}")["epochs"]


def wait_stored(fleet, name, total):
    wait_for(lambda: sum(epoch["total"] for epoch in epochs(fleet, name)) == total)


def mark(fleet, name, after):
    wait_stored(fleet, name, after)
    assert fleet.product.cli("mark", "cache off", "--engine", name).returncode == 0


def test_a_split_is_of_one_epoch_or_any_two_and_the_address_keeps_them(fleet, tab):
    fleet.ask("alpha", "leak", 20)
    mark(fleet, "alpha", 20)
    fleet.ask("alpha", FINE, 30)
    wait_stored(fleet, "alpha", 50)
    first, second = (str(epoch["id"]) for epoch in epochs(fleet, "alpha"))
    tab.set_viewport_size(PHONE)
    tab.goto(f"{fleet.product.admin_url}/#/compare")
    tab.get_by_role("combobox", name="By", exact=True).select_option("concurrency")
    sides = tab.locator(".sides > section")
    later = re.compile(rf"Epoch {second} \(cache off\).*0 of 30")
    earlier = re.compile(f"Epoch {first} .*20 of 20")
    expect(sides).to_have_text([later])
    tab.get_by_role("combobox", name="Epoch").select_option(first)
    expect(sides).to_have_text([earlier])
    tab.get_by_role("combobox", name="Beside").select_option(second)
    expect(sides).to_have_count(2)
    tab.reload()
    expect(sides).to_have_text([later, earlier])
    expect(tab.get_by_role("combobox", name="Beside")).to_have_value(second)
    assert overflowing(tab) == []


def test_few_responses_at_other_loads_are_not_enough_data(fleet, tab):
    fleet.ask("beta", FINE, 14)
    mark(fleet, "beta", 14)
    fleet.ask("beta", {"content": "<｜DSML｜tool_calls>", "delay": 0.1}, 16, 16)
    fleet.ask("beta", FINE | {"delay": 0.2}, 10, 10)
    wait_stored(fleet, "beta", 40)
    tab.goto(f"{fleet.product.admin_url}/#/compare?engine=beta")
    expect(tab.locator("main")).to_contain_text("16 of 26")
    expect(tab.locator(".reason")).to_contain_text("Not enough data")
    expect(tab.locator("main")).not_to_contain_text("within chance")


def test_the_verdict_on_a_change_stays_after_a_restart_with_the_same_flags(fleet, tab):
    fleet.ask("gamma", "leak", 20)
    mark(fleet, "gamma", 20)
    fleet.ask("gamma", FINE, 40)
    wait_stored(fleet, "gamma", 60)
    tab.goto(f"{fleet.product.admin_url}/#/compare?engine=gamma")
    expect(tab.locator(".reason")).to_contain_text("100%")
    verdict = tab.locator(".reason").inner_text()
    fleet.engines["gamma"].restart()
    wait_for(lambda: len(epochs(fleet, "gamma")) == 3, 60)
    tab.reload()
    expect(tab.locator("tbody tr")).to_have_count(3)
    expect(tab.locator(".reason")).to_have_text(verdict)
