"""Which web pages may call the server."""

import pytest

from tensorpier_server import example
from tensorpier_server.settings import SettingsError, load_settings
from tests.support.keyed_server import KeyedServer
from tests.support.server import Server

PAGE, OTHER = "http://localhost:3000", "http://localhost:3001"
INFER = "/v2/models/colours/infer"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    origins = [PAGE, "https://App.example:443/"]
    with KeyedServer(tmp_path_factory.mktemp("origins"), {"ada": {}}, example=True, allowed_origins=origins) as running:
        yield running


@pytest.mark.parametrize("origin", [PAGE, "https://app.example"])
@pytest.mark.parametrize(
    ("method", "path", "body", "key", "code"),
    [
        ("POST", INFER, example.REQUEST, ..., 200),
        ("POST", "/v2/models/colours/generate_stream", {"rgb": [1, 2, 3]}, ..., 200),
        ("GET", "/v1/models", None, ..., 200),
        ("GET", "/v2/models/colours", None, ..., 200),
        ("GET", "/v2/models/absent", None, ..., 404),
        ("POST", INFER, example.REQUEST, "wrong", 401),
    ],
)
def test_an_allowed_page_can_read_every_kind_of_reply(keyed, origin, method, path, body, key, code):
    reply = keyed.http(method, path, body, {"Origin": origin}, key)
    assert (reply.code, reply.headers.get_all("access-control-allow-origin")) == (code, [origin])
    exposed = set(reply.headers["access-control-expose-headers"].split(", "))
    assert {"odla-status", "x-request-id", "retry-after", "retry-after-ms", "x-should-retry"} <= exposed
    assert "origin" in reply.headers.get_all("vary")


@pytest.mark.parametrize("path", [INFER, "/v1/chat/completions", "/v1/tensors/1", "/metrics"])
def test_a_preflight_needs_no_key_and_shows_nothing(keyed, path):
    reply = keyed.http("OPTIONS", path, headers={"Origin": PAGE, **PREFLIGHT}, key=None)
    assert (reply.code, reply.body, reply.headers["access-control-allow-origin"]) == (200, b"", PAGE)
    assert reply.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    assert keyed.http("POST", path, {}, {"Origin": PAGE, **PREFLIGHT}, key=None).code == 401


@pytest.mark.parametrize("origin", [OTHER, f"{PAGE}.other.test", "https://localhost:3000", "null", "*"])
def test_any_other_page_is_refused(keyed, origin):
    for method, body, headers in ("OPTIONS", None, PREFLIGHT), ("POST", example.REQUEST, {}):
        reply = keyed.http(method, INFER, body, {"Origin": origin, **headers})
        assert (reply.code, reply.headers["access-control-allow-origin"]) == (403, None)
        assert "allowed_origins" in reply.json()["error"]


@pytest.mark.parametrize(
    ("origin", "site", "code"),
    [
        ("https://gateway.test", "same-origin", 200),
        (OTHER, "same-origin", 200),
        (OTHER, "same-site", 403),
        ("http://rebound.test", "same-origin", 403),
    ],
)
def test_the_servers_own_page_may_come_through_a_gateway_that_changes_host(keyed, origin, site, code):
    assert keyed.http("POST", INFER, example.REQUEST, {"Origin": origin, "Sec-Fetch-Site": site}).code == code


@pytest.mark.parametrize(("flag", "allowed"), [(PAGE, PAGE), ("*", "*")])
def test_the_flag_lets_a_page_call_a_server_without_keys(flag, allowed):
    with Server("--example", "--allowed-origins", flag) as server:
        reply = server.http("POST", INFER, example.REQUEST, {"Origin": PAGE})
        assert (reply.code, reply.headers["access-control-allow-origin"]) == (200, allowed)
        assert server.http("GET", "/v2", headers={"Origin": PAGE, "Host": "rebound.test"}).code == 403


def test_origins_are_read_as_browsers_write_them(monkeypatch):
    monkeypatch.setenv("TENSORPIER_ALLOWED_ORIGINS", "HTTP://A.test:80/, https://bücher.test:8443,http://[::1]:3000")
    assert load_settings({}).allowed_origins == [
        "http://a.test",
        "https://xn--bcher-kva.test:8443",
        "http://[::1]:3000",
    ]


@pytest.mark.parametrize(
    "origin", ["localhost:3000", "http://a.test/app", "https://*.a.test", "null", "http://a:99999"]
)
def test_what_no_browser_would_send_stops_the_start(origin):
    with pytest.raises(SettingsError, match="allowed_origins"):
        load_settings({"allowed_origins": [origin]})
