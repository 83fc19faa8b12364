"""A remembered layout decodes a request exactly as the codec does."""

import asyncio
import copy
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import ElementType, OdlaError
from tensorpier.protocol import inference_pb
from tensorpier_server.api.grpc import layouts
from tensorpier_server.api.grpc.tensor_codec import decode_open
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.layouts import LayoutCache
from tensorpier_server.api.staging import on_heap
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller
from tests.scheduler.simulation import caller
from tests.support.http_codec import decode_body

TENANT = caller("a").tenant
TENSORS = st.tuples(
    st.sampled_from([element for element in ElementType if element is not ElementType.BYTES]),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(["binary"] * 8 + ["data", "resident"]),
)


def request_of(tensors):
    inputs, size = [], 0
    for position, (element, shape, how) in enumerate(tensors):
        zeros = np.zeros(shape, element.dtype)
        described = {"datatype": element.name, "shape": shape}
        forms = {
            "binary": described | {"parameters": {"binary_data_size": zeros.nbytes}},
            "data": {"datatype": "FP32", "shape": shape, "data": [0] * zeros.size},
            "resident": {"resident": "an-id"},
        }
        inputs.append({"name": f"x{position}", **forms[how]})
        size += zeros.nbytes * (how == "binary")
    return json.dumps({"inputs": inputs}).encode(), size


def plain(decoded):
    body, inputs = decoded
    return body, [(name, x if isinstance(x, str) else (x.dtype, x.shape, x.tobytes())) for name, x in inputs]


@given(st.lists(TENSORS, min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_hit_is_what_the_codec_gives(tensors, random):
    cache, (text, size) = LayoutCache(), request_of(tensors)
    cache.learn(TENANT, False, text, *decode_body(text, bytes(size), bodies.InferRequest, False))
    is_plain = size > 0 and all(how == "binary" and element is not ElementType.BOOL for element, _, how in tensors)
    assert (cache.decode(TENANT, False, text, bytes(size)) is not None) == is_plain
    assert cache.decode(caller("b").tenant, False, text, bytes(size)) is None
    for open_protocol in (False, True):
        for binary in (random.randbytes(size), bytes(size + 1), bytes(max(0, size - 1))):
            hit = cache.decode(TENANT, open_protocol, text, binary)
            try:
                due = decode_body(text, binary, bodies.InferRequest, open_protocol)
            except OdlaError:
                assert hit is None
            else:
                assert hit is None or plain(hit) == plain(due)


def test_strings_are_split_anew_each_time():
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 8}}
    cache, text, binary = LayoutCache(), json.dumps({"inputs": [tensor]}).encode(), b"\4\0\0\0text"
    cache.learn(TENANT, True, text, *decode_body(text, binary, bodies.InferRequest, True))
    assert cache.decode(TENANT, True, text, binary) is None


@given(st.lists(TENSORS, min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_grpc_requests_decode_as_without_the_cache(tensors, random):
    cache = layouts.LayoutCache()

    async def direct(request, context):
        inputs = await decode_open(request, context, on_heap, 2**20)
        cache.learn(request, inputs, (0, 7), context)
        return inputs

    async def cached(request, context):
        if (recalled := cache.recall(request, context)) is None:
            return await direct(request, context)
        assert (recalled.model, recalled.outputs, context.priority, request.id) == ("m", ("y",), 7, "an id")
        return recalled.inputs

    async def outcome(decode, request):
        try:
            return plain((None, await decode(copy.copy(request), RequestContext(Caller(TENANT, ""), 0.0))))
        except OdlaError as refusal:
            return str(refusal)

    async def compare():
        inputs = [{"name": how, "datatype": element.name, "shape": shape} for element, shape, how in tensors]
        sizes = [np.zeros(shape, element.dtype).nbytes for element, shape, _ in tensors]
        for raw in (map(bytes, sizes), *(map(random.randbytes, each) for each in (sizes, sizes[::-1], sizes[1:]))):
            request = inference_pb.ModelInferRequest(
                model_name="m", id="an id", inputs=inputs, outputs=[{"name": "y"}], raw_input_contents=list(raw)
            )
            assert await outcome(cached, request) == await outcome(direct, request)

    asyncio.run(compare())
