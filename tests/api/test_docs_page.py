"""`/docs` and its examples, behind a gateway that puts the server under a prefix and changes `Host`."""

import http.server
import threading

import pytest
from playwright.sync_api import expect

from tests.support.server import Server
from tests.support.shared_objects import SharedObject

PREFIX = "/ml/pier"


@pytest.fixture(scope="module")
def gateway():
    with Server("--example", "--system-shared-memory") as server:

        class Forwarder(http.server.BaseHTTPRequestHandler):
            def forward(self):
                if not self.path.startswith(f"{PREFIX}/"):
                    return self.send_error(404)
                body = self.rfile.read(int(self.headers["content-length"] or 0))
                headers = {name: value for name, value in self.headers.items() if name != "Host"}
                reply = server.http(self.command, self.path.removeprefix(PREFIX), body, headers)
                self.send_response(reply.code)
                for name, value in reply.headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(reply.body)

            do_GET = do_POST = do_PUT = do_DELETE = forward

        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as forwarder:
            threading.Thread(target=forwarder.serve_forever, daemon=True).start()
            yield server, f"http://127.0.0.1:{forwarder.server_port}{PREFIX}"
            forwarder.shutdown()


def turn_of(operation):
    """What makes something goes first, and what takes it away goes last."""
    method, path, _ = operation
    return method == "delete" or "/un" in path, "register" not in path, "{" in path


def test_each_example_runs_as_it_stands(gateway):
    server, _ = gateway
    document, ids = server.http("GET", "/openapi.json").json(), {}
    operations = [(method, path, each[method]) for path, each in document["paths"].items() for method in each]
    assert len(operations) > 50
    with SharedObject(12, "/inputs"):
        for method, path, operation in sorted(operations, key=turn_of):
            body = None
            if described := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                (body,) = document["components"]["schemas"][described["schema"]["$ref"].rpartition("/")[2]]["examples"]
            # test_openai.py sends those that need Hugging Face models. The others need a file.
            if (operation["tags"] == ["OpenAI"] and method == "post") or "{upload}/" in path:
                continue
            examples = {each["name"]: each["example"] for each in operation["parameters"] if "example" in each}
            reply = server.http(method.upper(), path.format(**examples, **ids), body)
            assert reply.code == 200, (path, reply.body)
            if path in ("/v1/computations", "/v1/uploads"):
                ids[path[len("/v1/") : -1]] = reply.json()["id"]
            elif path == "/v1/tensors":
                ids["tensor"] = reply.json()["outputs"][0]["resident"]
    assert server.http("POST", "/v2/repository/models/colours/load").code == 200


@pytest.mark.slow
def test_the_page_sends_them_and_needs_nothing_outside_its_prefix(browser, gateway):
    _, base = gateway
    urls = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{base}/docs/")
        for path, answer in ("/v2/models/{name}/infer", "orange"), ("/v1/ops/{op}/run", "FP32"):
            block = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
            block.locator(".opblock-summary-control").click()
            block.get_by_role("button", name="Execute").click()
            expect(block.locator(".live-responses-table .response-col_status").last).to_have_text("200", timeout=60_000)
            expect(block.locator(".live-responses-table")).to_contain_text(answer)
    assert f"{base}/v2/models/colours/infer" in urls
    assert all(url.startswith(f"{base}/") for url in urls)
