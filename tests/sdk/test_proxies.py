"""The SDK over HTTP follows the usual proxy variables. Only the test's own proxy knows the host `pier.test`."""

import os
import socket

import pytest

import tensorpier
from tensorpier.protocol.errors import Cause
from tests.support.arrays import assert_same_bits, floats
from tests.support.certificates import Authority
from tests.support.either_client import KINDS, client_of
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.relays import ForwardProxy

KEY = key_of("alice")
CREDENTIALS, IN_A_URL = "zoë:p@ss:word", "zo%C3%AB:p%40ss:word"


@pytest.fixture(autouse=True)
def no_other_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def ports(authority):
    """Of a real server for each scheme."""
    certificate, key = authority.server(hosts=["pier.test"])
    with (
        KeyedServer(key.parent, {"alice": {}}) as plain,
        KeyedServer(key.parent, {"alice": {}}, tls_cert=certificate, tls_key=key) as secured,
    ):
        yield {"http": plain.ports["http"], "https": secured.ports["http"]}


@pytest.fixture(params=["http", "https"])
def scheme(request):
    return request.param


@pytest.fixture
def connect(kind, scheme, authority):
    trust = {"ca_file": authority.ca_file} if scheme == "https" else {}
    return lambda host="pier.test", **options: client_of(
        kind, f"{scheme}://{host}:8000", KEY, shared_memory=False, **trust, **options
    )


@pytest.mark.parametrize("variable", ["{}_proxy", "all_proxy"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_calls_pass_a_proxy(ports, scheme, connect, monkeypatch, variable, case):
    with ForwardProxy(ports[scheme], CREDENTIALS) as proxy:
        monkeypatch.setenv(case(variable.format(scheme)), f"http://{IN_A_URL}@{proxy.address}/")
        with connect() as pier:
            assert pier.status()["ready"]
            assert_same_bits(pier.read(pier.put(array := floats(2**18))), array)
    assert (
        proxy.requests[0] == {"http": "GET http://pier.test:8000/v1/status", "https": "CONNECT pier.test:8000"}[scheme]
    )
    assert (KEY.encode() in proxy.heard) == (scheme == "http")


@pytest.mark.parametrize("scheme", ["https"])
def test_a_tunnel_checks_the_servers_certificate(ports, connect, monkeypatch):
    with ForwardProxy(ports["https"]) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
        with connect("other.test") as pier, pytest.raises(tensorpier.OdlaError, match="CERTIFICATE_VERIFY_FAILED"):
            pier.status()


@pytest.mark.parametrize(
    ("password", "code", "cause"),
    [("wrong", 407, Cause.UNAUTHENTICATED), ("right", 403, Cause.NOT_PERMITTED), ("right", 503, Cause.UNAVAILABLE)],
)
def test_a_refusal_names_the_proxy_and_no_secret(ports, scheme, connect, monkeypatch, password, code, cause):
    with ForwardProxy(ports[scheme], "me:right", refusal=code) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"me:{password}@{proxy.address}")
        with connect(retries=1) as pier, pytest.raises(tensorpier.OdlaError) as refused:
            pier.status()
    assert refused.value.cause is cause
    assert f"the proxy at {proxy.address}" in str(refused.value)
    assert f"HTTP {code}" in str(refused.value)
    assert password not in repr(refused.value)
    assert len(proxy.requests) == 1 + cause.retryable


@pytest.mark.parametrize("scheme", ["http"])
@pytest.mark.parametrize(("promise", "kept"), [(b"", False), (b"Proxy-Connection: Keep-Alive\r\n", True)])
def test_a_proxys_connection_is_kept_only_if_it_says_so(connect, monkeypatch, threads, promise, kept):
    """tinyproxy, for one, closes it a moment after a reply that would let it live."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.getsockname()[1]}")
        with connect(retries=0) as pier:
            call = threads.submit(pier.status)
            with proxy.accept()[0] as peer:
                peer.recv(2**16)
                peer.sendall(b"HTTP/1.1 200 OK\r\nodla-status: ODLA_SUCCESS\r\n%bcontent-length: 2\r\n\r\n{}" % promise)
                assert call.result() == {}
                again = threads.submit(pier.status)
                assert peer.recv(2**16).startswith(b"GET ") == kept
            proxy.close()
            assert isinstance(again.exception(), tensorpier.UnavailableError)


def test_a_proxy_that_is_absent_or_silent(connect, monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ALL_PROXY", address := f"127.0.0.1:{proxy.getsockname()[1]}")
        with connect(retries=0) as pier:
            with pytest.raises(tensorpier.UnavailableError, match=f"pier.test:8000 through the proxy at {address}"):
                pier.status()
            proxy.listen()
            with pytest.raises(tensorpier.DeadlineError):
                pier.status(timeout=0.05)


@pytest.mark.parametrize(
    ("url", "phrase"),
    [
        ("socks5://me:secret@127.0.0.1:1080", "ALL_PROXY names a socks5:// proxy"),
        ("https://me:secret@127.0.0.1", "ALL_PROXY names a https:// proxy"),
        ("http://me:secret/@127.0.0.1", "ALL_PROXY must be of the form"),
        ("http://me:secret@", "ALL_PROXY must be of the form"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_named_before_any_call(monkeypatch, url, phrase):
    monkeypatch.setenv("ALL_PROXY", url)
    with pytest.raises(ValueError, match=phrase) as raised:
        tensorpier.Client("http://pier.test")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "variables", "first_hop"),
    [
        ("http://pier.test", {"HTTP_PROXY": "one:1", "ALL_PROXY": "two:2"}, ("one", 1)),
        ("http://pier.test", {"HTTP_PROXY": "one:1", "http_proxy": "http://two"}, ("two", 80)),
        ("http://pier.test", {"HTTPS_PROXY": "one:1"}, ("pier.test", 80)),
        ("https://pier.test", {"HTTP_PROXY": "one:1"}, ("pier.test", 443)),
        ("http://pier.test", {"ALL_PROXY": "socks5://one", "NO_PROXY": "a, .test"}, ("pier.test", 80)),
        ("http://pier.test", {"ALL_PROXY": "one:1", "no_proxy": "*"}, ("pier.test", 80)),
        ("http://pier.test:8", {"ALL_PROXY": "one:1", "no_proxy": "pier.test:8"}, ("pier.test", 8)),
        ("http://pier.test:8", {"ALL_PROXY": "one:1", "no_proxy": "pier.test:9,ier.test"}, ("one", 1)),
        ("http://[2001:db8::1]", {"ALL_PROXY": "one:1", "no_proxy": "2001:db8::1"}, ("2001:db8::1", 80)),
        ("http://192.0.2.7", {"ALL_PROXY": "one:1", "NO_PROXY": "a,::/0, 192.0.2.0/24"}, ("192.0.2.7", 80)),
        ("http://192.0.2.7", {"ALL_PROXY": "one:1", "NO_PROXY": "192.0.2.0/30,::/0"}, ("one", 1)),
        ("http://localhost.test", {"ALL_PROXY": "one:1"}, ("one", 1)),
        ("http://[::1]", {"ALL_PROXY": "one:1"}, ("::1", 80)),
        ("http://0.0.0.0", {"ALL_PROXY": "one:1"}, ("0.0.0.0", 80)),
        ("http://127.0.0.2", {"ALL_PROXY": "socks5://one"}, ("127.0.0.2", 80)),
    ],
)
def test_where_a_client_would_connect(monkeypatch, url, variables, first_hop):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert tensorpier.Client(url)._transport._link.first_hop == first_hop


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_this_host_is_called_directly(ports, kind, monkeypatch, host):
    with ForwardProxy(ports["http"]) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.address)
        with client_of(kind, f"http://{host}:{ports['http']}", KEY) as pier:
            assert pier.status()["ready"]
    assert not proxy.connections
