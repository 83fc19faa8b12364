"""The page, in headless Chromium."""

import contextlib
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.keyed_server import key_of
from tests.telemetry.names import MARKUP, MARKUP_MODEL

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert found, "these tests need Chromium on PATH; on Debian, apt-get install chromium"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=found) as launched:
        yield launched


@contextlib.contextmanager
def opened(browser, server, **options):
    """Fails on a script's error, a breach of the policy, a request to another origin, or a key in a URL."""
    urls, errors, origin = [], [], server.url("http")
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or errors.append(line.text))
        assert "default-src 'none'" in page.goto(origin).headers["content-security-policy"]
        yield page
        assert page.evaluate("window.ran") is None
    assert not errors
    assert len(urls) > 5
    assert all(url.startswith(f"{origin}/") and "secret" not in url for url in urls), urls


def enter(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Open").click()


def run(page, target=None):
    """The status that the form shows."""
    if target:
        page.select_option("#target", target)
    page.click("#run")
    return page.inner_text("#result .pill")


def test_it_asks_for_a_key_and_shows_what_that_key_may_see(browser, watched):
    with opened(browser, watched) as page:
        expect(page.locator("#key-form")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
        enter(page, "a wrong secret")
        expect(page.locator("#key-problem")).to_contain_text("not one of this server's")

        enter(page, key_of("operator"))
        expect(page.locator("#callers td:first-child")).to_have_text(["operator", "search", MARKUP])
        expect(page.locator("#faults")).to_contain_text("broken")
        expect(page.locator("#models")).to_contain_text(MARKUP_MODEL)
        assert run(page, "op:noisy") == "ODLA_SUCCESS"
        assert page.locator("main img, #bold").count() == 0

        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("main")).to_be_hidden()
        enter(page, key_of(MARKUP))
        expect(page.locator("#callers td:first-child")).to_have_text([MARKUP])
        assert run(page, f"model:{MARKUP_MODEL}") == "ODLA_SUCCESS"
        expect(page.locator("#targets")).to_contain_text(MARKUP_MODEL)
        assert page.locator("main img, header nav img, #bold").count() == 0
        assert not any(name in page.text_content("body") for name in ("operator", "private", "broken"))


def test_a_page_just_opened_has_the_past_of_callers_without_a_key(browser, server):
    body = {"inputs": [{"name": "steps", "datatype": "INT64", "shape": [], "data": [100_000]}]}
    assert server.http("POST", "/v2/models/spin/infer", body, {"tensorpier-client": "<i>ada"}).code == 200
    with opened(browser, server, viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        area = page.locator("#chart polygon", has_text="<i>ada")
        expect(area).to_be_visible()  # so it has a height
        expect(page.locator("#callers")).to_contain_text("<i>ada")
        expect(page.locator("#key-form")).to_be_hidden()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_form_gives_results_and_errors(browser, server):
    with opened(browser, server) as page:
        assert run(page, "op:topk") == "ODLA_SUCCESS"
        expect(page.locator("#result pre").first).to_contain_text("9, 7")
        page.locator("#params label", has_text="axis").locator("input").fill("5")
        assert run(page) == "ODLA_INVALID_PARAM"
        expect(page.locator("#result")).to_contain_text("HTTP 400, request ")

        page.select_option("#target", "model:identity_int64")
        values = page.get_by_label("Values")
        values.fill(str(np.iinfo(np.int64).max))
        assert run(page) == "ODLA_SUCCESS"
        expect(page.locator("#result pre")).to_contain_text(str(np.iinfo(np.int64).max))
        values.fill("1 2 oops")
        assert run(page) == "error"
        expect(page.locator("#result")).to_contain_text("commas")


def test_one_click_runs_each_op_and_ordinary_models(browser, server):
    ops = [f"op:{op['name']}" for op in server.http("GET", "/v1/ops").json() if "." not in op["name"]]
    models = ("colours", "pair", "lookup", "detector", "spin", "identity_bytes", "identity_bool", "identity_bf16")
    with opened(browser, server) as page:
        targets = [*ops, *(f"model:{name}" for name in models)]
        failed = {target: page.inner_text("#result") for target in targets if run(page, target) != "ODLA_SUCCESS"}
    assert not failed
