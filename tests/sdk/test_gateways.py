"""The SDK's transports against what may stand in front of a server."""

import asyncio
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import pytest

import tensorpier
from tensorpier._grpc import transports
from tensorpier.protocol.errors import Cause
from tests.support.certificates import Authority


@contextmanager
def gateway(codes, tls=None):
    """Answers with each of these codes in turn. A 200 stands for the server's own answer, and echoes the request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            code = codes.pop(0)
            self.send_response(code)
            refusal = f"<h1>Sorry</h1> {self.headers['authorization']}"
            body = (json.dumps({"path": self.path, **self.headers}) if code == 200 else refusal).encode()
            if code == 200:
                self.send_header("Odla-Status", "ODLA_SUCCESS")
                self.send_header("Transfer-Encoding", "chunked")
                body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        if tls is not None:
            serving.socket = tls.wrap_socket(serving.socket, server_side=True)
        threading.Thread(target=serving.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{serving.server_port}"
        finally:
            serving.shutdown()


@pytest.fixture(params=["sync", "async"])
def status(request):
    def blocking(url, **options):
        with tensorpier.Client(url, **options) as pier:
            return pier.status()

    async def awaiting(url, **options):
        async with tensorpier.AsyncClient(url, **options) as pier:
            return await pier.status()

    return blocking if request.param == "sync" else lambda url, **options: asyncio.run(awaiting(url, **options))


def test_a_gateways_passing_failures_are_retried(status):
    with gateway([502, 503, 200]) as address:
        seen = status(f"http://{address}/behind/", key="secret", name="team a")
    assert (seen["path"], seen["authorization"], seen["tensorpier-client"]) == (
        "/behind/v1/status",
        "Bearer secret",
        "team%20a",
    )


def test_another_kind_of_server_is_called_that(status, server):
    with gateway([404]) as address, pytest.raises(tensorpier.NotFoundError, match=r"other than tensorpier.*Sorry"):
        status(f"http://{address}")
    with pytest.raises(tensorpier.OdlaError, match="gRPC port"):
        status(f"http://{server.address('grpc')}")


def test_a_gateways_refusal_does_not_repeat_the_key(status):
    with gateway([401]) as address, pytest.raises(tensorpier.OdlaError, match=r"HTTP 401.*Sorry") as refused:
        status(f"http://{address}", key="open sesame")
    assert refused.value.cause is Cause.UNAUTHENTICATED
    assert "sesame" not in repr(refused.value)


def test_https_trusts_the_systems_authorities_by_default(status, tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.server())
    with gateway([200], tls) as address:
        with pytest.raises(tensorpier.OdlaError, match="CERTIFICATE_VERIFY_FAILED"):
            status(f"https://{address}")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca_file))
        assert status(f"https://{address}")["path"] == "/v1/status"


@contextmanager
def grpc_server(handler):
    class Everything(grpc.GenericRpcHandler):
        def service(self, details):
            return handler

    serving = grpc.server(ThreadPoolExecutor(1), [Everything()])
    port = serving.add_insecure_port("127.0.0.1:0")
    serving.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        serving.stop(None)


@pytest.mark.parametrize("code", [grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL])
def test_a_grpc_reply_that_was_cut_short_is_retried(status, code):
    calls = []

    def cut_short(request, context):
        """What the library reports when HAProxy ends the reply of a replica that was killed."""
        calls.append(request)
        context.abort(code, "Stream removed (Data frame with END_STREAM flag received)")

    with (
        grpc_server(grpc.unary_unary_rpc_method_handler(cut_short)) as url,
        pytest.raises(tensorpier.OdlaError) as raised,
    ):
        status(url, retries=2)
    assert (raised.value.status, len(calls)) == (tensorpier.OdlaStatus.RECOVERABLE_ERR, 3)


@pytest.mark.parametrize(("early_seconds", "cause"), [(0, Cause.UNAVAILABLE), (60, Cause.TIMEOUT)])
def test_a_stream_that_loses_its_status_at_its_deadline_has_timed_out(monkeypatch, early_seconds, cause):
    monkeypatch.setattr(transports, "_EARLY_SECONDS", early_seconds)

    def lose_it(requests, context):
        context.abort(grpc.StatusCode.INTERNAL, "Internal error from Core")

    async def send_in_chunks(url):
        async with tensorpier.AsyncClient(url, retries=0, shared_memory=False) as pier:
            await pier.infer("any", {"x": np.zeros(2**22, np.float32)}, timeout=30)

    with (
        grpc_server(grpc.stream_stream_rpc_method_handler(lose_it)) as url,
        pytest.raises(tensorpier.OdlaError) as raised,
    ):
        asyncio.run(send_in_chunks(url))
    assert raised.value.cause is cause
