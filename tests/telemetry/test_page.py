"""The page's figures, in headless Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import onnx_models
from tests.support.keyed_server import key_of
from tests.support.relays import Relay
from tests.support.server import Server
from tests.telemetry.names import MARKUP, MARKUP_MODEL
from tests.telemetry.page import PHONE, enter, opened, run

pytestmark = pytest.mark.slow

SHORT_SPIN = {"inputs": [{"name": "steps", "datatype": "INT64", "shape": [], "data": [100_000]}]}


def row_of(page, name):
    return page.locator("#callers tbody tr").filter(has=page.get_by_text(name, exact=True))


def tile(page, label):
    return page.locator("#figures .card", has_text=label)


def test_it_asks_for_a_key_and_shows_what_that_key_may_see(browser, watched):
    with opened(browser, watched) as page:
        expect(page.locator("#key-form")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
        enter(page, "a wrong secret")
        expect(page.locator("#key-problem")).to_contain_text("not one of this server's")

        enter(page, key_of("operator"))
        names = page.locator("#callers td:first-child")
        expect(names).to_have_count(3)
        assert set(names.all_inner_texts()) == {"operator", "search", MARKUP}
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
    assert server.http("POST", "/v2/models/spin/infer", SHORT_SPIN, {"tensorpier-client": "<i>ada"}).code == 200
    with opened(browser, server, viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        area = page.locator("#chart polygon", has_text="<i>ada")
        expect(area).to_be_visible()  # so it has a height
        expect(page.locator("#callers")).to_contain_text("<i>ada")
        expect(page.locator("#key-form")).to_be_hidden()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_long_run_holds_the_device_and_is_first_in_a_colour_of_its_own(browser, model_folder):
    with Server("--model", f"spin={model_folder / 'spin.onnx'}") as server, opened(browser, server) as page:
        for number in range(11):
            server.http("POST", "/v2/models/spin/infer", SHORT_SPIN, {"tensorpier-client": f"idle {number}"})
        rows = page.locator("#callers tbody tr")
        expect(rows).to_have_count(11)
        with server.send_and_leave_open("spin", onnx_models.ENDLESS_SPIN, "twelfth"):
            nearly_all = re.compile(r"^(9\d|100)%$")
            expect(rows.first.locator("td").nth(1)).to_have_text(nearly_all)
            expect(tile(page, "Device time").locator("strong")).to_have_text(nearly_all)
            expect(tile(page, "Queued")).to_contain_text("1 running")
            expect(rows.first).to_contain_text("twelfth")
            expect(rows.first).to_be_in_viewport()
            colour = "each => getComputedStyle(each).color"
            first, *others = page.locator("#callers .swatch").evaluate_all(f"all => all.map({colour})")
            assert first not in others
            assert page.locator("#chart polygon", has_text="twelfth").evaluate(colour) == first


def test_an_admin_sees_refused_keys(browser, watched):
    total = watched.http("GET", "/v1/overview").json()["refusals"]["total"] + 20  # opening the page adds none
    with opened(browser, watched, key_of("operator")) as page:
        for _ in range(20):
            assert watched.http("POST", "/v2/models/spin/infer", SHORT_SPIN, key="a wrong key").code == 401
        expect(tile(page, "Requests")).to_contain_text(f"{total} refused")
        expect(tile(page, "Requests")).not_to_contain_text("none failing")
        expect(page.locator("#faults")).to_contain_text(f"{total} requests had a wrong key")
    with opened(browser, watched, key_of("search")) as page:
        expect(tile(page, "Requests")).to_contain_text("failing")
        expect(page.locator("main")).not_to_contain_text("refused")


def test_on_a_phone_a_name_is_spelled_out_and_stays_beside_its_figures(browser, server, door):
    name = f"Zoë@{door}.a-long-name-of-a-host.example"
    with server.client(door, name=name) as zoe:
        zoe.infer("colours", {"rgb": np.zeros((1, 3), np.float32)})
    with opened(browser, server, **PHONE) as page:
        row = row_of(page, name)
        expect(row).to_be_visible()
        row.evaluate("row => row.lastChild.scrollIntoView({block: 'center', inline: 'end'})")
        assert page.locator("#callers").evaluate("box => box.scrollLeft") > 200
        for cell in row.locator("td").first, row.locator("td").last:
            expect(cell).to_be_in_viewport(ratio=0.95)
        assert row.evaluate("row => row.firstChild.scrollWidth <= row.firstChild.clientWidth")


class PrefixGateway(Relay):
    """Serves under /ml/pier, and nothing else."""

    def pass_on(self, client, server):
        while data := client.recv(2**16):
            head = re.match(rb"(GET|POST) (/ml/pier\b/?)?", data)
            server.sendall(head[1] + (b" /" if head[2] else b" /absent") + data[head.end() :] if head else data)


def test_it_works_behind_a_prefix_even_without_its_last_slash(browser, server):
    with PrefixGateway(server.ports["http"]) as gateway:
        url = f"http://{gateway.address}/ml/pier"
        with opened(browser, server, url=f"{url}/") as page:
            assert [run(page, target) for target in ("op:topk", "model:colours")] == ["ODLA_SUCCESS"] * 2
        with browser.new_page() as page:
            page.goto(url, wait_until="commit")
            expect(page.locator("#state")).to_have_text("ready")
