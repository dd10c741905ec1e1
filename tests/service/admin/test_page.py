"""The status page in Chromium."""

import pytest
from playwright.sync_api import expect

from support.browser import sign_in
from support.clients import CHAT, WITH_TOOLS, block, dsml, http
from support.hangs import CASES, GpuEngine
from support.product import Product
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.tools
HOSTILE = '<script>window.hacked = 1</script><img src=x onerror="window.hacked = 1">'


@pytest.fixture(scope="module")
def rig():
    with (
        Simulator("--dp-size", "2") as engine,
        Product(
            engine.url, "--wedged-after", "2s", config={"admin_token": "admin-token"}
        ) as product,
    ):
        product.wait_state("healthy")
        for content in ["Fine."] * 20 + [f"{HOSTILE}\n{block(dsml('read', path=HOSTILE))}"] * 8:
            http.post(product.url + CHAT, json=WITH_TOOLS | {"simulate": {"content": content}})
        wait_for(lambda: len(product.get("/api/captures")["captures"]) == 8)
        yield engine, product


@pytest.fixture
def page(rig, tab):
    tab.goto(rig[1].admin_url)
    return tab


def test_it_follows_a_wedged_rank_live(rig, page):
    card = page.get_by_role("region", name="sglang", exact=True)
    expect(card.get_by_role("img", name="8 bad of 28")).to_be_visible()
    rig[0].wedge("rank", 1)
    expect(card).to_contain_text("DP rank 1 of 2: The scheduler's heartbeat has stopped")
    expect(page.locator(".incident", has_text="wedge on")).to_contain_text(
        "No way to restart is configured"
    )
    rig[0].heal()
    expect(page.locator(".incident", has_text="wedge on")).to_contain_text("resolved")


def test_it_shows_what_each_rank_and_its_gpu_do_during_a_hang(page, tmp_path):
    [ranks] = [case["ranks"] for case in CASES if case["id"] == "incident-on-gpus"]
    with (
        GpuEngine(ranks, tmp_path) as engine,
        Product(engine.url, "--wedged-after", "4s", env=engine.with_gpus) as product,
    ):
        wait_for(lambda: product.status()["evidence"]["gpus"] and product.status()["ready"])
        engine.go_silent()
        page.goto(product.admin_url)
        expect(page.get_by_role("region", name="GPUs of sglang")).to_contain_text("0% (55%)")
        expect(page.get_by_text("waiting for its GPU").first).to_be_visible()
        page.get_by_role("link", name="Incident", exact=True).first.click()
        stacks = page.get_by_role("region", name="Stacks by rank")
        stacks.get_by_text("scheduler_").first.click()
        expect(stacks.locator("pre").first).to_be_visible()


def test_it_says_what_is_corrupt_and_which_remedy_is_in_force(page):
    config = {
        "integrity": {"interval": 0.1, "token_floor": 1_000_000},
        "recovery": {"spike_remedies": ["flush_cache", "bypass_cache"]},
    }
    with Simulator() as engine, Product(engine.url, config=config) as product:
        page.goto(product.admin_url)
        card = page.get_by_role("region", name="sglang", exact=True)
        expect(card).to_contain_text("Wrong reads in 3 h")
        engine.set(stale_share=0.5)
        expect(card.locator(".note.red")).to_contain_text("cached reads were wrong")
        expect(card).to_contain_text("Tried: flush cache. The flush of the cache did not help")
        expect(card).to_contain_text("In force: bypass cache.")
        expect(card).to_contain_text("The bypass of the cache helped")
        expect(page.get_by_role("region", name="Trouble")).to_contain_text("remedy")


def test_captured_text_needs_the_token_and_stays_text(page):
    page.get_by_role("link", name="Captures").click()
    page.get_by_role("link", name="cap-").first.click()
    page.get_by_role("button", name="Enter the token").click()
    assert "hacked" not in page.content()
    sign_in(page)
    expect(page.locator("pre.output")).to_contain_text(HOSTILE)
    expect(page.locator("pre.output mark")).to_contain_text("<｜DSML｜invoke")
    page.get_by_text("1 message").click()
    expect(page.get_by_role("region", name="Messages")).to_contain_text("text 7")
    expect(page.locator("main")).to_contain_text("Its prompt is not on disk")
    assert (
        page.evaluate("window.hacked") is None
        and page.locator("main script, main img").count() == 0
    )


def test_pause_and_resume_work_by_keyboard(rig, page):
    pause = page.get_by_role("button", name="Pause restarts")
    expect(pause).to_be_visible()
    for _ in range(12):
        page.keyboard.press("Tab")
        if pause.evaluate("(button) => button === document.activeElement"):
            break
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    sign_in(page)
    expect(page.get_by_role("button", name="Change the pause")).to_be_focused()
    assert rig[1].status()["recovery"]["paused"]
    for key in ("Enter", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    wait_for(lambda: not rig[1].status()["recovery"]["paused"])


def test_every_view_fits_a_phone_in_light_and_dark(rig, page):
    page.set_viewport_size({"width": 360, "height": 740})
    backgrounds = set()
    for scheme, view, text in (
        ("light", "", "Latest incidents"),
        ("dark", "captures", "cap-"),
        ("dark", "compare/all", "95% interval"),
    ):
        page.emulate_media(color_scheme=scheme)
        page.goto(f"{rig[1].admin_url}/#/{view}")
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
