"""Tensors in system shared memory, through stock tritonclient."""

import threading

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException, serialize_byte_tensor, shared_memory

from tests.support.shared_objects import SharedObject, new_key
from tests.support.stock_stream import StockStream

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.full((2, 3), 10, np.float32)


@pytest.fixture
def memory(stock):
    """Registered as `r`."""
    with SharedObject(4 * 2**20) as made:
        stock.region("r", made)
        yield made
        stock.call("unregister_system_shared_memory")


def echo(stock, array, model="identity_fp32", size=None, room=None):
    """From the start of `r` to its second half."""
    output = stock.output_in("r", "y", room or size or array.nbytes, 2 * 2**20)
    return stock.call("infer", model, [stock.tensor_in("r", "x", array, size)], outputs=[output])


def test_with_tritonclients_own_helpers(stock):
    key = new_key()
    handle = shared_memory.create_shared_memory_region("own", key, 4 * A.nbytes)
    try:
        shared_memory.set_shared_memory_region(handle, [A, B])
        stock.call("register_system_shared_memory", "own", key, 4 * A.nbytes)
        inputs = [stock.tensor_in("own", "a", A), stock.tensor_in("own", "b", B, offset=24)]
        outputs = [stock.output_in("own", "sum", 24, 48), stock.output_in("own", "difference", 24, 72)]
        stock.call("infer", "pair", inputs, outputs=outputs)
        got = shared_memory.get_contents_as_numpy(handle, np.float32, [2, 2, 3], 48).tolist()
    finally:
        stock.call("unregister_system_shared_memory", "own")
        shared_memory.destroy_shared_memory_region(handle)
    assert got == [(A + B).tolist(), (A - B).tolist()]


@pytest.mark.parametrize("binary", [True, False])
def test_offsets_add_up_and_tensors_may_be_mixed(stock, memory, binary):
    stock.region("part", memory, offset=5001, size=100)
    memory.write(b"\xee" * 100, 5001)
    memory.write(A, 5004)
    inputs = [stock.tensor_in("part", "a", A, offset=3), stock.tensor("b", B, binary)]
    outputs = [stock.output_in("part", "sum", 40, 50), stock.output("difference", binary)]
    result = stock.call("infer", "pair", inputs, outputs=outputs)
    assert result.as_numpy("difference").tolist() == (A - B).tolist()
    assert memory.read(5050, 27) == b"\xee" + (A + B).tobytes() + b"\xee\xee"
    if stock.door == "http":
        assert result.get_output("sum") == {"name": "sum", "datatype": "FP32", "shape": [2, 3]}
    else:
        assert (result.get_output("sum").shape, result.get_response().raw_output_contents[0]) == ([2, 3], b"")


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (500, 1000)])
def test_scalar_empty_and_large_tensors(stock, memory, shape):
    sent = np.array(np.random.default_rng(0).random(shape), np.float32)
    memory.write(sent.tobytes())
    output = echo(stock, sent).get_output("y")
    assert tuple(output["shape"] if stock.door == "http" else output.shape) == shape
    assert memory.read(2 * 2**20, sent.nbytes) == sent.tobytes()


def test_strings(stock, memory):
    strings = np.array([b"", "é".encode(), b"a\0"], np.object_)
    raw = serialize_byte_tensor(strings).item()
    memory.write(raw)
    echo(stock, strings, "identity_bytes", len(raw))
    assert memory.read(2 * 2**20, len(raw)) == raw
    with stock.refused(400, f"needs {len(raw)} bytes"):
        echo(stock, strings, "identity_bytes", len(raw), room=len(raw) - 1)
    memory.write(b"\xff\xff")
    with stock.refused(400, "runs past"):
        echo(stock, strings, "identity_bytes", len(raw))


@pytest.mark.parametrize("door", ["grpc"])
def test_on_a_stream(server, stock, memory):
    rows = np.arange(80, dtype=np.float32).reshape(20, 1, 4)
    memory.write(rows)
    with StockStream(server) as stream:
        for number, row in enumerate(rows):
            output = stock.output_in("r", "y", 16, 1000 + 16 * number)
            stream.send("rows", [stock.tensor_in("r", "x", row, offset=16 * number)], outputs=[output])
        assert [stream.reply().get_output("y").shape for _ in rows] == [[1, 4]] * 20
    assert memory.read(1000, rows.nbytes) == rows.tobytes()


def test_a_request_outlasts_its_region_and_its_inputs_are_a_copy(server, stock, memory, threads):
    memory.write(A)
    with server.device_held():
        waiting = threads.submit(echo, stock, A)
        server.wait_for_queue(1)
        stock.call("unregister_system_shared_memory", "r")
        memory.write(B)
    waiting.result()
    assert memory.read(2 * 2**20, A.nbytes) == A.tobytes()
    with stock.refused(404, "no shared-memory region 'r'"):
        echo(stock, A)


def test_a_window_that_is_too_small_gives_the_size_needed_and_nothing_is_written(stock, memory):
    outputs = [stock.output_in("r", "sum", 24), stock.output_in("r", "difference", 20, 24)]
    with stock.refused(400, "output 'difference' needs 24 bytes", "has 20"):
        stock.call("infer", "pair", [stock.tensor("a", A), stock.tensor("b", B)], outputs=outputs)
    assert memory.read(0, 48) == bytes(48)


@pytest.mark.parametrize(
    ("size", "offset", "phrase"),
    [(20, 0, "needs 24 bytes, but 20 came"), (24, 4 * 2**20 - 23, "has only 4194304"), (24, -8, "not negative")],
)
def test_bad_windows(stock, memory, size, offset, phrase):
    with stock.refused(400, phrase):
        stock.call("infer", "identity_fp32", [stock.tensor_in("r", "x", A, size, offset)])


@pytest.mark.parametrize("door", ["http"])
def test_what_cannot_go_with_a_region(server, memory):
    window = {"shared_memory_region": "r", "shared_memory_byte_size": 4}
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "parameters": window}
    for change, phrase in [
        ({"inputs": [{**tensor, "data": [1]}]}, "cannot also have data"),
        ({"inputs": [{**tensor, "parameters": {"shared_memory_region": "r"}}]}, "needs both"),
        ({"outputs": [{"name": "y", "parameters": {**window, "binary_data": True}}]}, "both binary_data"),
        ({"outputs": [{"name": "y", "parameters": {**window, "classification": 1}}]}, "both classification"),
        ({"outputs": [{"name": "y", "parameters": window}] * 2}, "twice"),
        ({"outputs": [{"name": "y", "parameters": window}], "parameters": {"keep": True}}, "kept"),
    ]:
        reply = server.http("POST", "/v2/models/identity_fp32/infer", {"inputs": [tensor], **change})
        assert (reply.code, phrase in reply.json()["error"]) == (400, True), reply.body
    assert server.http("POST", "/v1/ops/topk/run", {"inputs": [tensor]}).code == 501


def test_a_shrunk_region_fails_its_request_and_is_not_grown(server, stock, memory, threads):
    with server.device_held():
        waiting = threads.submit(echo, stock, A)
        server.wait_for_queue(1)
        memory.resize(10)
    with stock.refused(400, "has shrunk to 10 bytes"):
        waiting.result()
    with stock.refused(400, "has shrunk to 10 bytes"):
        echo(stock, A)
    with stock.refused(400, "has shrunk to 10 bytes"):
        stock.call("infer", "identity_fp32", [stock.tensor("x", A)], outputs=[stock.output_in("r", "y", 24)])
    assert memory.size == 10
    memory.resize(4 * 2**20)
    echo(stock, A)


@pytest.mark.slow
def test_shrinking_at_any_moment_brings_nothing_down(server, stock, memory, threads):
    restarts, stop, large = server.status()["worker_restarts"], threading.Event(), np.ones(2**19, np.float32)

    def shrink_and_grow():
        for pause in np.random.default_rng(0).random(100_000) / 150:
            memory.resize(4096)
            if stop.wait(0.0002):
                return
            assert memory.size == 4096
            memory.resize(4 * 2**20)
            stop.wait(pause)

    shrinking, failures = threads.submit(shrink_and_grow), []
    try:
        for _ in range(60):
            try:
                echo(stock, large)
            except InferenceServerException as failure:
                failures.append(failure.message())
    finally:
        stop.set()
    shrinking.result()
    assert all("the object behind the shared-memory region 'r'" in failure for failure in failures)
    assert server.status()["worker_restarts"] == restarts
