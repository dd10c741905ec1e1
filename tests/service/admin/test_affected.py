"""A corruption on the status page, in a real browser."""

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, card, overflowing
from support.clients import CHAT, http
from support.product import Product
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.tools


def test_the_page_says_what_to_do_and_who_was_affected(tab):
    config = {
        "integrity": {"enabled": False, "audit": True, "interval": 0.05, "token_floor": 10**7}
    }
    with Simulator("--tokenize") as engine, Product(engine.url, config=config) as product:
        product.wait_state("healthy")
        engine.set(stale_share=0.5)
        numbers = iter(range(10**6))

        def shown_wrong():
            number = next(numbers)
            messages = [
                {"role": "system", "content": "word " * 99},
                {"role": "user", "content": str(number)},
            ]
            body = {"messages": messages, "cache_salt": str(number // 2), "user": "<b>alice</b>"}
            http.post(product.url + CHAT, json=body, headers={"X-Request-Id": f"ticket-{number}"})
            return product.metric("audits_total", outcome="cache") and product.incidents()

        [incident] = wait_for(shown_wrong, 60)
        tab.set_viewport_size(PHONE)
        tab.goto(f"{product.admin_url}/#/incidents/{incident['id']}")
        summary, affected = card(tab, "Summary"), card(tab, "Who was affected")
        expect(summary).to_contain_text("sglang-watchdog remedy bypass_cache")
        expect(summary).to_contain_text("Reason codecache")
        expect(summary).not_to_contain_text("Bad responses in that time")
        affected.get_by_role("button").first.click()
        expect(affected.get_by_role("region", name="Exposed responses")).to_contain_text("ticket-")
        expect(affected.locator(".badge").first).to_have_text("shown wrong")
        assert not overflowing(tab)
        tab.goto(f"{product.admin_url}/#/compare/all")
        expect(tab.locator("main").get_by_role("alert")).to_contain_text("is corrupt")
