"""Opens the page in headless Chromium, and works its form."""

import contextlib

from playwright.sync_api import expect

PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def opened(browser, server, key=None, url=None, **options):
    """Fails on a script's error, a breach of the policy, a request to another origin, or a key in a URL."""
    urls, errors, url = [], [], url or f"{server.url('http')}/"
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or errors.append(line.text))
        assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
        if key:
            enter(page, key)
        yield page
        assert page.evaluate("window.ran") is None
    assert not errors
    assert len(urls) > 5
    assert all(each.startswith(url) and "secret" not in each for each in urls), urls


def enter(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Open").click()


def choose(page, target):
    page.select_option("#target", target)
    expect(page.locator("#status .busy")).to_have_count(0)


def outcome(page):
    """The status that the form shows, once its run has ended."""
    expect(page.locator("#stop")).to_be_hidden()
    return page.inner_text("#status")


def run(page, target=None):
    if target:
        choose(page, target)
    page.click("#run")
    return outcome(page)


def field(page, name, label):
    return page.get_by_role("group", name=name, exact=True).get_by_label(label)
