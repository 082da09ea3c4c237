import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, since Playwright keeps an event loop running that async tests cannot share."""
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_ARGUMENTS)


@pytest.fixture
def page(browser):
    """A page in a new browser context. A script error or a policy violation fails the test."""
    page = browser.new_page()
    errors = []

    def record_policy_violation(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", record_policy_violation)
    page.requested_urls = []
    page.on("request", lambda request: page.requested_urls.append(request.url))
    yield page
    page.context.close()
    assert errors == []
