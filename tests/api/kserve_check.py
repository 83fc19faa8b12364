"""Calls a server with kserve's clients. It needs a process of its own, because kserve clashes with tritonclient."""

import asyncio
import sys

import httpx
import numpy as np
import pytest
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

CASES = [
    ("FP32", np.array([[1.5, np.nan], [np.inf, -np.inf]], np.float32)),
    ("INT64", np.array([2**62 + 1, -1])),
    ("FP32", np.zeros((2, 0), np.float32)),
]


def request(datatype, array, binary):
    tensor = InferInput("x", list(array.shape), datatype)
    tensor.set_data_from_numpy(array, binary_data=binary)
    return InferRequest(f"identity_{datatype.lower()}", [tensor], request_id="7")


def check(response, sent):
    assert response.id == "7"
    np.testing.assert_array_equal(response.outputs[0].as_numpy(), sent, strict=True)


async def over_http(url):
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, "pair")
        assert not await client.is_model_ready(url, "corrupt")
        in_json = [("INT64", CASES[1][1], False), ("FP32", np.float32([0.1, 2]), False)]
        for datatype, sent, binary in [(*case, True) for case in CASES] + in_json:
            asked = request(datatype, sent, binary)
            check(await client.infer(url, asked, model_name=asked.model_name), sent)
        with pytest.raises(httpx.HTTPStatusError, match="unknown model: 'nope'"):
            await client.infer(url, request("INT64", CASES[1][1], True), model_name="nope")


async def over_grpc(address):
    async with InferenceGRPCClient(address) as client:
        assert await client.is_server_live()
        assert await client.is_server_ready()
        assert await client.is_model_ready("pair")
        for datatype, sent in CASES:
            check(await client.infer(request(datatype, sent, binary=True)), sent)
        from_list = InferRequest("identity_fp32", [InferInput("x", [2], "FP32", [1, 2])], request_id="7")
        check(await client.infer(from_list), np.float32([1, 2]))


if __name__ == "__main__":
    asyncio.run(over_http(sys.argv[1]))
    asyncio.run(over_grpc(sys.argv[2]))
    print("kserve is satisfied")
