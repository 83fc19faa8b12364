"""What only HTTP has: JSON as people write it, the binary extension, compression and the error body."""

import gzip
import json
import socket
import struct
import zlib

import numpy as np
import pytest

from tests.support.arrays import floats

LENGTH = "Inference-Header-Content-Length"


def request(datatype, shape, data, **fields):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}], **fields}


def echo(server, datatype, shape, data, **fields):
    return server.http(
        "POST", f"/v2/models/identity_{datatype.lower()}/infer", request(datatype, shape, data, **fields)
    )


def send_binary(server, path, head, blob):
    encoded = json.dumps(head).encode()
    return server.http("POST", path, encoded + blob, {LENGTH: str(len(encoded))})


def binary_input(name, datatype, shape, size):
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}


def assert_refused(reply, code, *phrases):
    body = reply.json()
    assert (reply.code, reply.headers["content-type"]) == (code, "application/json"), body
    assert list(body) == ["error", "odla_status", "odla_code", "infini_status"]
    assert reply.headers["odla-status"] == body["odla_status"] != "ODLA_SUCCESS"
    for phrase in phrases:
        assert phrase in body["error"]


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "flat"),
    [
        ("FP32", [2, 2], [[1, 2], [3, 4]], [1, 2, 3, 4]),
        ("fp32", [2, 1, 2], [[1, 2], [3, 4]], [1, 2, 3, 4]),
        ("FP32", [1, 2, 2], [[1, 2], [3, 4]], [1, 2, 3, 4]),
        ("FP32", [], 2.5, [2.5]),
        ("FP32", [2, 0], [[], []], []),
        ("FP32", [3], ["NaN", "Infinity", float("-inf")], ["NaN", "Infinity", "-Infinity"]),
        ("BF16", [2], [0.5, 3], [0.5, 3]),
        ("INT32", [2], [1.0, -2], [1, -2]),
        ("INT64", [2], [2**63 - 1, -(2**63)], [2**63 - 1, -(2**63)]),
        ("UINT64", [1], [2**64 - 1], [2**64 - 1]),
        ("BOOL", [3], [True, 0, 1], [True, False, True]),
        ("BYTES", [2, 2], [["NaN", 'a "NaN", [b]'], ["\\", "Infinity"]], ["NaN", 'a "NaN", [b]', "\\", "Infinity"]),
    ],
)
def test_json_as_people_write_it(server, datatype, shape, data, flat):
    reply = echo(server, datatype, shape, data)
    assert reply.headers["odla-status"] == "ODLA_SUCCESS"
    assert reply.json()["outputs"] == [{"name": "y", "datatype": datatype.upper(), "shape": shape, "data": flat}]


def test_a_file_saved_on_windows(server):
    text = "\ufeff" + json.dumps(request("FP32", [2, 1], [[1], [2]], outputs=None, extra=1), indent=2)
    reply = server.http(
        "POST", "/v2/models/identity_fp32/infer", text.replace("\n", "\r\n"), {"Content-Type": "text/plain"}
    )
    assert reply.json()["outputs"][0]["data"] == [1, 2]


def test_a_large_nested_tensor_in_json(server):
    sent = np.random.default_rng(0).standard_normal((300, 400)).astype(np.float32)
    got = echo(server, "FP32", [300, 400], sent.tolist()).json()["outputs"][0]["data"]
    np.testing.assert_array_equal(np.float32(got), sent.ravel())


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "phrases"),
    [
        ("FP32", [2, 3], [1, 2, 3, 4, 5], ["'x'", "6 values", "5 came"]),
        ("FP32", [2**20, 2**20], [1], ["1 came"]),
        ("FP32", [2**70], [1], ["overflows"]),
        ("FP32", [2, 3], [[1, 2], [3, 4], [5, 6]], ["nested"]),
        ("FP32", [2, 2], [[1], [2, 3, 4]], ["nested"]),
        ("FP32", [2, 1], [[1], []], ["'x'"]),
        ("FP32", [1], "][[", ["not FP32"]),
        ("FP32", [1], [None], ["not FP32"]),
        ("FP32", [1], ["one"], ["not FP32"]),
        ("FP32", [1], [1e39], ["1e+39", "range of FP32"]),
        ("FP16", [1], [70000], ["range of FP16"]),
        ("UINT8", [1], [300], ["300", "0 to 255"]),
        ("UINT64", [1], [-1], ["-1", "UINT64"]),
        ("INT32", [1], [1.5], ["not INT32"]),
        ("BOOL", [1], [2], ["not BOOL"]),
        ("BYTES", [59], ["s" * 59], ["counts strings"]),
        ("BYTES", [1], [[]] * 100_000, ["0 came"]),
        ("BYTES", [1], [5], ["must be strings"]),
        ("BYTES", [2, 3], [["a", "b"], ["c", "d"], ["e", "f"]], ["nested"]),
        ("FLOAT", [1], [1], ["unknown datatype 'FLOAT'", "FP32"]),
        ("QINT8", [1], [1], ["use /v1"]),
        ("FP32", "2", [1, 2], ["inputs[0].shape"]),
        ("FP32", [1], None, ["either data or"]),
    ],
)
def test_bad_tensors(server, datatype, shape, data, phrases):
    assert_refused(echo(server, datatype, shape, data), 400, *phrases)


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (b'{"inputs": [', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"inputs": [], "id": "\xff"}', "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b"{}", "`inputs`"),
        (b'{"extra": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (b'{"inputs": [], "parameters": {"timeout": -1}}', "timeout"),
        (b'{"inputs": [], "parameters": {"sequence_start": true}}', "sequence_id"),
    ],
    ids=range(8),
)
def test_bad_bodies(server, body, phrase):
    assert_refused(server.http("POST", "/v2/models/pair/infer", body), 400, phrase)


def test_binary_and_json_tensors_mix_in_both_directions(server):
    head = {
        "inputs": [
            {"name": "a", "datatype": "FP32", "shape": [1, 3], "data": [10, 10, 10]},
            {**binary_input("b", "FP32", [1, 3], 12), "data": None},
        ],
        "outputs": [{"name": "sum", "parameters": {"binary_data": False}}, {"name": "difference"}],
        "parameters": {"binary_data_output": True},
    }
    reply = send_binary(server, "/v2/models/pair/infer", head, floats(3).tobytes())
    length = int(reply.headers[LENGTH])
    as_json, as_binary = json.loads(reply.body[:length])["outputs"]
    assert as_json == {"name": "sum", "datatype": "FP32", "shape": [1, 3], "data": [10, 11, 12]}
    assert as_binary == binary_input("difference", "FP32", [1, 3], 12)
    assert np.frombuffer(reply.body[length:], np.float32).tolist() == [10, 9, 8]


def test_a_body_that_is_one_bare_tensor(server):
    reply = server.http("POST", "/v2/models/scale/versions/2/infer", floats(3).tobytes(), {LENGTH: "0"})
    length = int(reply.headers[LENGTH])
    assert json.loads(reply.body[:length])["outputs"][0]["shape"] == [1, 3]
    assert np.frombuffer(reply.body[length:], np.float32).tolist() == [0, 2, 4]
    reply = server.http("POST", "/v2/models/identity_bytes/infer", b"hello", {LENGTH: "0"})
    assert reply.body.endswith(struct.pack("<I", 5) + b"hello")
    assert_refused(server.http("POST", "/v2/models/pair/infer", b"1234", {LENGTH: "0"}), 400, "one input")


@pytest.mark.parametrize("length", ["999", "-1", "ten", "9" * 5000], ids=range(4))
def test_a_bad_header_length(server, length):
    assert_refused(server.http("POST", "/v2/models/pair/infer", b"{}", {LENGTH: length}), 400, LENGTH, "body's 2")


@pytest.mark.parametrize(
    ("tensor", "blob", "phrase"),
    [
        (binary_input("x", "FP32", [2], 8), b"1234", "only 4 bytes are left"),
        (binary_input("x", "FP32", [1], 4), b"12345678", "8 bytes follow"),
        (binary_input("x", "BYTES", [1], 6), struct.pack("<I", 900) + b"ab", "runs past"),
        (binary_input("x", "BOOL", [1], 1), b"\x02", "0 or 1"),
    ],
)
def test_bad_binary_data(server, tensor, blob, phrase):
    assert_refused(send_binary(server, "/v2/models/identity_fp32/infer", {"inputs": [tensor]}, blob), 400, phrase)


@pytest.mark.parametrize(
    ("accepted", "used"), [("gzip", "gzip"), ("br, Deflate;q=0.5", "deflate"), ("gzip;q=0", None), ("identity", None)]
)
def test_replies_are_compressed_only_as_accepted(server, accepted, used):
    reply = server.http(
        "POST", "/v2/models/identity_fp32/infer", request("FP32", [1], [7]), {"Accept-Encoding": accepted}
    )
    assert reply.headers["content-encoding"] == used
    body = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[used](reply.body)
    assert json.loads(body)["outputs"][0]["data"] == [7]


@pytest.mark.parametrize(
    ("encoding", "body", "code", "phrase"),
    [
        ("gzip", gzip.compress(b" " * 50_000_000), 413, "1048576"),
        ("gzip", b"plain", 400, "not valid 'gzip'"),
        ("GZIP", gzip.compress(b"{}")[:-4], 400, "whole"),
        ("br", b"{}", 400, "gzip or deflate"),
    ],
    ids=["bomb", "not gzip", "cut short", "unknown"],
)
def test_bad_compressed_bodies(strict_server, encoding, body, code, phrase):
    headers = {"Content-Encoding": encoding, "Accept-Encoding": "gzip"}
    assert_refused(strict_server.http("POST", "/v2/models/pair/infer", body, headers), code, phrase)


def test_a_chunked_body_is_limited_too(strict_server):
    chunks = iter([b" " * 500_000] * 4)
    assert_refused(strict_server.http("POST", "/v2/models/pair/infer", chunks), 413, "1048576")


def test_an_oversized_body_is_refused_before_it_is_sent(strict_server):
    reply = strict_server.http("POST", "/v2/models/pair/infer", headers={"Content-Length": str(10**12)})
    assert_refused(reply, 413, str(10**12), "1048576")


@pytest.mark.parametrize(
    ("method", "path", "code"),
    [
        ("GET", "/nowhere", 404),
        ("GET", "/v2/models/pair/infer", 405),
        ("DELETE", "/v2", 405),
        ("GET", "/v1/ops/x", 404),
    ],
)
def test_wrong_routes(server, method, path, code):
    assert_refused(server.http(method, path), code)


def test_broken_http_gets_a_status_too(server):
    with socket.create_connection(("127.0.0.1", server.ports["http"])) as connection:
        connection.sendall(b"hello there\r\n\r\n")
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 400")
    assert b"odla-status: ODLA_INVALID_PARAM" in reply


def test_a_name_stays_text(server):
    reply = server.http("GET", "/v2/models/%3Cb%3E%0D%0Aodla-status:%20x")
    assert_refused(reply, 404, r"'<b>\r\nodla-status: x'")
    assert reply.headers.get_all("odla-status") == ["ODLA_FILE_NOT_EXIST"]


def test_only_the_servers_own_pages_may_call_it(server):
    assert server.http("POST", "/v2/repository/index", headers={"Origin": server.url("http")}).code == 200
    for headers in ({"Origin": "http://other.test"}, {"Origin": "http://other.test", "Host": "other.test"}):
        assert_refused(server.http("POST", "/v2/repository/models/pair/unload", headers=headers), 403, "other.test")


BROWSER = {"Accept-Language": "en"}


@pytest.mark.parametrize(
    ("host", "headers", "served"),
    [
        *[(host, BROWSER, True) for host in ("LocalHost.:1", "app.localhost", "127.1.2.3:80", "[::1]:8", "0.0.0.0:8")],
        *[(host, {}, True) for host in ("x", "backend:8000", "host.docker.internal:8000", "")],
        *[(host, BROWSER, False) for host in ("x", "host.docker.internal")],
        *[(host, {}, False) for host in ("evil.example:8000", "localhost.evil.example", "127.0.0.1.evil.example")],
        *[(host, {}, False) for host in ("evil.", "evillocalhost.com", "evil.example:no", "a" * 300)],
    ],
)
def test_a_server_on_loopback_without_keys_answers_only_to_local_names(server, host, headers, served):
    for method, path in [("GET", "/v1/usage"), ("GET", "/"), ("GET", "/v2/health/live"), ("POST", "/v1/tensors")]:
        reply = server.http(
            method, path, request("FP32", [1], [1]) if served and method == "POST" else None, {"Host": host, **headers}
        )
        if served:
            assert reply.code == 200
            for output in reply.json()["outputs"] if method == "POST" else ():
                server.http("DELETE", f"/v1/tensors/{output['resident']}")
        else:
            assert_refused(reply, 403, "Host", "DNS rebinding")
