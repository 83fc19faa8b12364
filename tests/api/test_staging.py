"""Large inputs land in the workers' shared memory as they are read, on every route."""

import http.client
import json
import select
import socket
import ssl
import sys
from random import Random

import grpc
import numpy as np
import pytest

from tensorpier.protocol import accelerator_pb
from tensorpier.protocol import inference_pb as pb
from tests.support import onnx_models
from tests.support.arrays import assert_same_bits
from tests.support.certificates import Authority
from tests.support.server import Server
from tests.support.shared_objects import SharedObject
from tests.support.stock_client import StockClient

KIB = 1024
# The real server, but a request fails if a large tensor has to be copied into the arena after its front end.
WITHOUT_COPIES = """
import os
from tensorpier_server.cli import main
from tensorpier_server.ipc.arena import Arena

def copy(self, array, lasting=False, original=Arena.copy):
    kept_from_a_front_end = lasting and os.environ["TENSORPIER_FRONTENDS"] != "1"  # it must outlast that process
    assert array.nbytes < 16 * 1024 or kept_from_a_front_end, f"{array.nbytes} bytes were not staged"
    return original(self, array, lasting)

def place_of(self, array, original=Arena.place_of):
    place = original(self, array)
    assert place is None or place.offset % 64 == 0, place
    return place

Arena.copy, Arena.place_of = copy, place_of
main()
"""


def start(folder, *flags):
    onnx_models.save(onnx_models.identity(), folder / "models/echo.onnx")
    return Server("--models", folder / "models", *flags, command=(sys.executable, "-P", "-c", WITHOUT_COPIES))


@pytest.fixture(scope="module")
def copyless(tmp_path_factory):
    with start(tmp_path_factory.mktemp("staging"), "--system-shared-memory", "--max-bytes-in-flight=16MiB") as running:
        yield running


def noise(size, seed=0):
    return np.random.default_rng(seed).random(size // 4, np.float32)


def post(array, padding=0, *headers):
    tensor = {"name": "x", "datatype": "FP32", "shape": array.shape, "parameters": {"binary_data_size": array.nbytes}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}) + " " * padding
    lengths = f"Content-Length: {len(text) + array.nbytes}", f"Inference-Header-Content-Length: {len(text)}"
    return "\r\n".join(["POST /v2/models/echo/infer HTTP/1.1", *lengths, *headers, "", text]).encode() + array.tobytes()


def read_reply(file):
    code, headers = int(file.readline().split()[1]), http.client.parse_headers(file)
    return code, file.read(int(headers["content-length"]))[int(headers.get("inference-header-content-length", 0)) :]


def check_pipelined_bodies(connection, threads):
    """Requests of all sizes follow one another, and are cut anywhere."""
    random = Random(0)
    sizes = random.choices([4, 2000, 16 * KIB - 4, 16 * KIB, 20 * KIB, 600 * KIB, 3000 * KIB], k=40)
    arrays = [noise(size, seed) for seed, size in enumerate(sizes)]
    stream = memoryview(b"".join(post(array, random.choice([0, 1, 5000, 40_000])) for array in arrays))

    def send(rest):
        while rest:
            connection.sendall(rest[: (size := 2 ** random.randint(0, 20))])
            rest = rest[size:]

    with connection.makefile("rb") as file:
        sending = threads.submit(send, stream)
        for array in arrays:
            assert read_reply(file) == (200, array.tobytes())
        sending.result()


def test_http_bodies_however_they_arrive(copyless, threads):
    with socket.create_connection(("127.0.0.1", copyless.ports["http"]), 60) as connection:
        check_pipelined_bodies(connection, threads)


@pytest.mark.slow
def test_http_bodies_over_tls(tmp_path):
    certificate, key = (authority := Authority(tmp_path)).server()
    with start(tmp_path, "--tls-cert", certificate, "--tls-key", key) as server:
        plain = socket.create_connection(("127.0.0.1", server.ports["http"]), 60)
        context = ssl.create_default_context(cafile=authority.ca_file)
        with context.wrap_socket(plain, server_hostname="localhost") as connection, connection.makefile("rb") as file:
            for size in (16 * KIB, 600 * KIB, 5000 * KIB):
                small, large = noise(8), noise(size)
                connection.sendall(post(small) + post(large) + post(small))
                assert [read_reply(file) for _ in range(3)] == [(200, each.tobytes()) for each in (small, large, small)]


def test_a_body_that_is_refused_halfway_is_skipped(copyless):
    address, large = ("127.0.0.1", copyless.ports["http"]), post(noise(9000 * KIB))
    with socket.create_connection(address, 60) as first, socket.create_connection(address, 60) as second:
        first.sendall(large[:-1])
        second.sendall(large[:-1])
        assert select.select([first, second], [], [], 60)[0]  # one of them has its refusal
        for connection in (first, second):
            connection.sendall(large[-1:] + post(noise(32 * KIB)))
        codes = []
        for file in (first.makefile("rb"), second.makefile("rb")):
            codes.append(read_reply(file)[0])
            assert read_reply(file) == (200, noise(32 * KIB).tobytes())
    assert 429 in codes


@pytest.mark.parametrize("size", [16 * KIB, 600 * KIB])
@pytest.mark.parametrize("binary", [True, False])
def test_tritonclients_tensors(copyless, door, size, binary):
    array = noise(size)
    assert_same_bits(StockClient(copyless, door).infer("echo", {"x": array}, binary=binary)["y"], array)


@pytest.mark.parametrize("typed", [False, True])
def test_a_streams_tensors(copyless, typed):
    array = noise(600 * KIB)
    request = pb.ModelInferRequest(model_name="echo", raw_input_contents=[] if typed else [array.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=array.shape, contents={"fp32_contents": array[: typed * 2**30]})
    with grpc.insecure_channel(copyless.address("grpc")) as channel:
        method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        (reply,) = map(pb.ModelStreamInferResponse.FromString, method(iter([request.SerializeToString()])))
    assert reply.infer_response.raw_output_contents == [array.tobytes()]


@pytest.mark.parametrize("size", [0, 8, 600 * KIB])
def test_the_accelerators_unary_methods(copyless, size):
    def call(method, request):
        wire = channel.unary_unary(f"/tensorpier.v1.Accelerator/{method}")(request.SerializeToString())
        (output,) = accelerator_pb.TensorsResponse.FromString(wire).outputs
        return output

    tensor = accelerator_pb.Tensor(name="x", datatype="FP32", shape=[size // 4], data=noise(size).tobytes())
    with grpc.insecure_channel(copyless.address("grpc")) as channel:
        outputs = [
            call("Infer", accelerator_pb.InferRequest(model_name="echo", inputs=[tensor])),
            call("RunOp", accelerator_pb.OpRequest(op="rearrange", inputs=[tensor])),
        ]
        kept = call("PutTensors", accelerator_pb.PutTensorsRequest(inputs=[tensor]))
        outputs.append(call("ReadTensor", accelerator_pb.ById(id=kept.resident)))
    assert [(each.datatype, each.shape, each.data) for each in outputs] == [("FP32", tensor.shape, tensor.data)] * 3


def test_a_tensor_in_a_region(copyless, door):
    stock, array = StockClient(copyless, door), noise(600 * KIB)
    with SharedObject(array.nbytes) as memory:
        memory.write(array, 0)
        stock.region(door, memory)
        assert_same_bits(stock.call("infer", "echo", [stock.tensor_in(door, "x", array)]).as_numpy("y"), array)


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("size", [100 * KIB, 600 * KIB, 3000 * KIB])
def test_the_sdks_tensors(copyless, door, shared_memory, size):
    array = noise(size)
    with copyless.client(door, shared_memory=shared_memory) as pier:
        assert_same_bits(pier.infer("echo", {"x": array})["y"], array)
        assert_same_bits(next(iter(pier.map("echo", [{"x": array}])))["y"], array)
        assert_same_bits(pier.run_op("rearrange", [array])[0], array)
        with pier.put(array) as tensor:
            assert_same_bits(tensor.numpy(), array)
