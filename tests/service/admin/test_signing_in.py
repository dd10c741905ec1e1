"""The status page of an admin listener that is not on loopback."""

import pytest
from playwright.sync_api import expect

from support.browser import TOKEN, ask, sign_in
from support.certificates import Secret
from support.clients import block, dsml
from support.product import Product
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.tools


def on_every_address(product):
    product.command[product.command.index("--admin") + 1] = f":{product.admin_port}"
    return product


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_link_asks_for_the_token_and_then_leads_to_its_place(browser, tmp_path, scheme):
    secret = Secret(tmp_path / "secret")
    config = {"admin_token": TOKEN, "tls": secret.settings if scheme == "https" else {}}
    # Chromium has no way to be given an issuer. The test's own client checks the certificate.
    with Simulator() as engine, browser.new_context(ignore_https_errors=True) as context:
        product, tab = on_every_address(Product(engine.url, config=config)), context.new_page()
        with product.reach_with(token=TOKEN, verify=secret.trust(), scheme=scheme):
            product.wait_state("healthy")
            ask(product.url, {"content": block(dsml("read", path="private-output"))})
            [capture] = wait_for(lambda: product.get("/api/captures")["captures"])
            tab.goto(f"{product.admin_url}/runbook#leak_spike")
            expect(tab.locator("#leak_spike")).to_be_visible()
            tab.goto(f"{product.admin_url}/#/captures/{capture['id']}")
            tab.get_by_role("button", name="Cancel").click()
            tab.get_by_role("button", name="Enter the token").click()
            sign_in(tab, "wrong")
            expect(tab.get_by_role("dialog")).to_contain_text("That token is wrong.")
            sign_in(tab)
            expect(tab.locator("main")).to_contain_text("private-output")
            tab.get_by_role("link", name="Overview").click()
            expect(tab.locator("main")).to_contain_text("healthy")


def test_without_a_token_the_page_says_what_to_set(browser):
    tab = browser.new_page()
    with Simulator() as engine, on_every_address(Product(engine.url)) as product:
        assert product.cli("pause").returncode == 0
        tab.goto(product.admin_url)
        expect(tab.locator("main")).to_contain_text("healthy")
        # Chromium takes this name to loopback, and the watchdog takes it for any other site.
        tab.goto(product.admin_url.replace("127.0.0.1", "gpu-1.localhost"))
        expect(tab.locator("main")).to_contain_text("set admin_token")
