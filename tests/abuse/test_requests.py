"""Requests that are too large, too deep, or small with a huge cost. Each is refused while another tenant is served."""

import json
import zipfile
import zlib

import grpc
import numpy as np
import onnx
import pytest

from tensorpier import OdlaStatus
from tensorpier.protocol import accelerator_pb
from tests.abuse.capped import HEALTH, INFER, MAX_REQUEST, ROOM, RUDE, CappedServer, head, infer_message, refusal_of
from tests.support import onnx_models
from tests.support.keyed_server import MIB, refusal, usage
from tests.support.onnx_models import FLOAT, node, save, value
from tests.support.stock_client import StockClient

ROUTE = "/v2/models/double/infer"
TOO_LARGE = ("RESOURCE_EXHAUSTED", "ODLA_MEM_ERROR")
INVALID = ("INVALID_ARGUMENT", "ODLA_INVALID_PARAM")
DEPTH = 20_000
slow = pytest.mark.slow


def refused(reply, code, phrase):
    assert (reply.code, phrase in reply.json()["error"]) == (code, True), reply.body


def field(number, content):
    size, prefix = len(content), b""
    while size > 127:
        size, prefix = size >> 7, prefix + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + prefix + bytes([size]) + content


@slow
def test_the_cap_bites_where_the_limits_are_above_it(tmp_path):
    with CappedServer(tmp_path, max_request=4 * ROOM) as server, server.serving_another():
        connection = server.connect("http", head(f"Content-Length: {2 * ROOM}") + bytes(MIB // 16))
        assert b"the server ran out of memory" in connection.recv(1000)
        connection.close()


# Oversized


def test_a_declared_size_is_refused_before_any_of_the_body(capped):
    with capped.connect("http", head(f"Content-Length: {2**40}")) as connection:
        reply = connection.recv(1000)
    assert (reply[9:12], b"max_request" in reply) == (b"413", True)


@slow
def test_a_chunked_body_larger_than_the_cap(capped):
    refused(capped.http("POST", ROUTE, (bytes(MIB) for _ in range(ROOM // MIB + 100))), 413, "max_request")


@slow
def test_a_body_in_tiny_chunks_takes_no_more_than_its_size(capped):
    with capped.connect("http", head("Transfer-Encoding: chunked") + b"2\r\n  \r\n" * 500_000 + b"0\r\n\r\n") as sent:
        assert b"not valid JSON" in sent.recv(1000)


@slow
def test_an_oversized_grpc_message(capped):
    *statuses, text = capped.grpc_refusal(INFER, infer_message(MAX_REQUEST))
    assert (tuple(statuses), "max_request" in text) == (TOO_LARGE, True)
    for method, metadata in [(INFER, RUDE), (HEALTH, ())]:
        code, _, text = capped.grpc_refusal(method, bytes(ROOM), metadata)
        assert (code, "larger than max" in text) == ("RESOURCE_EXHAUSTED", True)


@pytest.mark.parametrize(
    "method", [HEALTH, "/grpc.health.v1.Health/Watch", "/inference.GRPCInferenceService/ServerLive"]
)
def test_a_method_that_needs_no_key_takes_only_small_messages(capped, method):
    assert capped.grpc_refusal(method, bytes(MIB), ())[:2] == TOO_LARGE
    assert capped.grpc_refusal(method, bytes(MIB), (), compression=grpc.Compression.Gzip)[:2] == TOO_LARGE


@slow
@pytest.mark.parametrize("size", [2 * MIB, MAX_REQUEST - 100])
def test_json_whose_values_would_take_many_times_its_size(capped, size):
    for before, item, after in [(b'{"inputs":[', b"{},", b"{}]}"), (b'{"inputs":[{"shape":[', b"1,", b"1]}]}")]:
        refused(capped.http("POST", ROUTE, before + item * (size // len(item)) + after), 413, "values outside")
    refused(capped.http("POST", "/v1/tensors/renew", b'{"ids":[%b""]}' % (b'"",' * (size // 3))), 413, "JSON")


@slow
@pytest.mark.parametrize("nested", [False, True])
def test_a_message_whose_fields_would_take_many_times_its_size(capped, nested):
    wire = field(5, field(4, b"") * (15 * MIB)) if nested else field(5, b"") * (15 * MIB)
    *statuses, text = capped.grpc_refusal(INFER, wire)
    assert (tuple(statuses), "fields" in text) == (TOO_LARGE, True)


@slow
def test_a_result_whose_json_would_take_many_times_its_size(capped):
    count = 15 * MIB
    reply = capped.http("POST", "/v2/models/fill/infer", onnx_models.fill_request(count))
    assert (reply.headers["transfer-encoding"], reply.body.count(b"0.0")) == ("chunked", count)


# Compression bombs


@slow
@pytest.mark.parametrize(("encoding", "bits"), [("gzip", 31), ("deflate", 15)])
def test_many_http_bombs_at_once(capped, threads, encoding, bits):
    packer = zlib.compressobj(9, zlib.DEFLATED, bits)
    first, again = (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    bomb, headers = first + again * 2048, {"Content-Encoding": encoding}
    refused(capped.http("POST", ROUTE, bomb, headers), 413, "inflates to at least")
    for reply in threads.map(lambda _: capped.http("POST", ROUTE, bomb, headers), range(30)):
        refused(reply, *((413, "max_request") if reply.code == 413 else (429, "max_bytes_in_flight")))


@slow
@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_grpc_bombs(capped, compression):
    bomb = infer_message(2 * MAX_REQUEST)
    *statuses, text = capped.grpc_refusal(INFER, bomb, compression=compression)
    assert (tuple(statuses), "inflates to at least" in text) == (TOO_LARGE, True)
    with capped.channel() as channel:
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        assert refusal_of(stream(iter([bomb]), metadata=RUDE, compression=compression))[:2] == TOO_LARGE


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_an_honest_compressed_request_of_several_steps(capped, door, algorithm):
    sent = np.arange(MIB, dtype=np.float32)[None] % 1000
    option = {"compression_algorithm" if door == "grpc" else "request_compression_algorithm": algorithm}
    answer = StockClient(capped, door, RUDE[0][1]).infer("double", {"x": sent}, **option)
    np.testing.assert_array_equal(answer["y"], 2 * sent)


@slow
@pytest.mark.parametrize("name", ["model.onnx", "model.pt2", "model.zip"])
def test_an_uploaded_zip_is_never_opened(capped, door, tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data/weights", bytes(64 * MIB))
    files = {f"file:1/{name}": (tmp_path / name).read_bytes()}
    stock = StockClient(capped, door, RUDE[0][1])
    with stock.refused(400, "cannot read" if name == "model.onnx" else "onnx" if name == "model.zip" else "only ONNX"):
        stock.call("load_model", "zipped", config="{}", files=files)


# Deep nesting


@pytest.mark.parametrize("depth", [DEPTH, MIB])
@pytest.mark.parametrize(
    ("path", "form"),
    [
        (ROUTE, '{"inputs":[{"name":"x","datatype":"FP32","shape":[1,1],"data":%s}]}'),
        (ROUTE, '{"inputs":[],"unknown":%s}'),
        ("/v1/ops/topk/run", '{"inputs":[],"params":{"k":%s}}'),
        ("/v1/computations", '{"computation":{"steps":%s}}'),
        ("/v2/repository/models/deep/load", '{"parameters":{"config":%s}}'),
    ],
)
def test_deep_json(capped, path, form, depth):
    refused(capped.http("POST", path, form % ("[" * depth + "1" + "]" * depth)), 400, "nested too deeply")


def test_deep_params_over_grpc(capped):
    request = accelerator_pb.OpRequest(op="topk", params_json='{"k":%s}' % ("[" * DEPTH + "]" * DEPTH))
    assert capped.grpc_refusal("/tensorpier.v1.Accelerator/RunOp", request.SerializeToString())[:2] == INVALID


@pytest.mark.parametrize(("depth", "statuses"), [(DEPTH, INVALID), (MIB, TOO_LARGE)])
def test_deep_protobuf(capped, depth, statuses):
    assert capped.grpc_refusal(INFER, b"\x73" * depth + b"\x74" * depth)[:2] == statuses


def test_deep_configs(capped, rude, door, tmp_path):
    model = onnx_models.scale(2)
    stock = StockClient(capped, door, RUDE[0][1])
    with stock.refused(400, "config"):
        config = '{"input":%s}' % ("[" * DEPTH + "]" * DEPTH)
        stock.call("load_model", "deep", config=config, files={"file:1/model.onnx": model.SerializeToString()})
    save(model, tmp_path / "deep/1/model.onnx")
    (tmp_path / "deep/config.pbtxt").write_text("unknown {" * 5000 + "}" * 5000)
    assert "config" in refusal(OdlaStatus.INVALID_PARAM, rude.upload, tmp_path / "deep")


@slow
def test_deep_onnx_subgraphs(rude, tmp_path):
    graph = b""
    for _ in range(3000):  # a graph's node, that node's attribute, and that attribute's graph
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    (tmp_path / "deep.onnx").write_bytes(field(7, graph))
    assert "nest" in refusal(OdlaStatus.INVALID_PARAM, rude.upload, tmp_path / "deep.onnx")


# Tiny requests for huge outputs


@pytest.mark.parametrize(
    ("op", "inputs", "params"),
    [
        ("random_uniform", [np.int32([30_000, 30_000])], {}),
        ("repeat_interleave", [np.float32([1]), np.int64([10**9])], {}),
        ("resize_interpolation", [np.ones((1, 1, 1, 1), np.float32), np.int32([30_000, 30_000])], {}),
    ],
)
def test_an_op_with_a_huge_output(rude, op, inputs, params):
    assert "max_response" in refusal(OdlaStatus.MEM_ERROR, rude.run_op, op, inputs, params)


@pytest.mark.parametrize(("count", "limit"), [(25 * MIB, "max_response"), (2**36, "run_memory")])
def test_a_model_with_a_huge_output(rude, count, limit):
    assert limit in refusal(OdlaStatus.MEM_ERROR, rude.infer, "fill", {"shape": np.int64([count])})


def test_a_computation_with_a_huge_value(rude):
    def build(graph):
        (noise,) = graph.run_op("random_uniform", [graph.argument("shape", np.int32, (1,))])
        return {"best": graph.run_op("topk", [noise], {"k": 1})[0]}

    with rude.computation(build) as computation:
        assert "max_response" in refusal(OdlaStatus.MEM_ERROR, computation.run, {"shape": np.int32([10**9])})


def test_a_huge_classification(capped, door):
    stock = StockClient(capped, door, RUDE[0][1])
    with stock.refused(413, "classification", "the limit is"):
        shape = stock.tensor("shape", np.int64([8 * MIB]))
        stock.call("infer", "fill", [shape], outputs=[stock.output("y", class_count=2**30)])


# Uploads that name a path outside themselves


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret.txt").write_bytes(b"the operator's own\n" * 10)
    yield tmp_path / "secret.txt"
    assert (tmp_path / "secret.txt").read_bytes() == b"the operator's own\n" * 10


def ways_to(path):
    return [str(path), f"{'../' * 12}{str(path)[1:]}", f"1/{'../' * 12}{str(path)[1:]}"]


def test_a_file_name_outside_the_upload(capped, door, secret):
    stock, model = StockClient(capped, door, RUDE[0][1]), onnx_models.scale(2).SerializeToString()
    for path in [*ways_to(secret), "..\\secret.txt", "1/\0.txt"]:
        with stock.refused(400, "must stay inside the upload"):
            stock.call("load_model", "out", config="{}", files={"file:1/model.onnx": model, f"file:{path}": b"mine"})
        files = [{"path": "model.onnx", "size": 1}, {"path": path, "size": 1}]
        refused(capped.http("POST", "/v1/uploads", {"name": "out", "files": files}), 400, "must stay inside")


def test_a_label_file_outside_the_upload(capped, door, secret):
    stock, model = StockClient(capped, door, RUDE[0][1]), onnx_models.scale(2).SerializeToString()
    for path in ways_to(secret):
        with stock.refused(400, "label"):
            config = json.dumps({"output": [{"name": "y", "label_filename": path}]})
            stock.call("load_model", "out", config=config, files={"file:1/model.onnx": model})


@slow
@pytest.mark.parametrize(("place", "way"), [("initializer", 0), ("constant", 1), ("subgraph", 2)])
def test_external_data_outside_the_upload(rude, secret, tmp_path, place, way):
    stolen = onnx.TensorProto(name="y", data_type=FLOAT, dims=[1, 2], data_location=onnx.TensorProto.EXTERNAL)
    stolen.external_data.add(key="location", value=ways_to(secret)[way])
    if place == "subgraph":
        built = onnx_models.branching(node("Constant", [], ["branch"], value=stolen))
    else:
        nodes = [node("Constant", [], ["y"], value=stolen)] if place == "constant" else []
        built = onnx_models.model(nodes, [], [value("y", FLOAT, [1, 2])])
        built.graph.initializer.extend([] if nodes else [stolen])
    (tmp_path / "thief.onnx").write_bytes(built.SerializeToString())
    assert "outside the upload" in refusal(OdlaStatus.INVALID_PARAM, rude.upload, tmp_path / "thief.onnx")
    assert usage(rude)["uploads"] == []
