import pytest
from playwright.sync_api import expect, sync_playwright

from support.tools import program


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def tab(browser):
    """A new tab, in which no script may fail and nothing may load from another host."""
    with browser.new_context(timezone_id="UTC") as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert errors == [] and all(url.startswith("http://127.0.0.1:") for url in requests)
