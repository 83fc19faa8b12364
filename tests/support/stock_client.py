"""Unmodified tritonclient, behind one face for both doors."""

from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

_GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    500: "ABORTED",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class StockClient:
    def __init__(self, server, door, authorization=None):
        self._headers = {"authorization": authorization} if authorization else {}
        self.door = door
        self._address = server.address(door)
        self._library = tritonclient.grpc if door == "grpc" else tritonclient.http

    def call(self, method, *arguments, headers=None, **options):
        # A client for each call, because the HTTP one cannot be shared between threads.
        with self._library.InferenceServerClient(self._address) as client:
            return getattr(client, method)(*arguments, headers={**self._headers, **(headers or {})}, **options)

    def document(self, method, *arguments):
        """What a call returns, as plain data."""
        return self.call(method, *arguments, **({"as_json": True} if self.door == "grpc" else {}))

    def tensor(self, name, array, binary=True):
        tensor = self._library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        tensor.set_data_from_numpy(array, **({"binary_data": binary} if self.door == "http" else {}))
        return tensor

    def output(self, name, binary=True, **options):
        return self._library.InferRequestedOutput(
            name, **options, **({"binary_data": binary} if self.door == "http" else {})
        )

    def region(self, name, memory, offset=0, size=None, **options):
        """Registers part of a `SharedObject`."""
        size = memory.size - offset if size is None else size
        self.call("register_system_shared_memory", name, memory.key, size, offset, **options)

    def tensor_in(self, region, name, array, size=None, offset=0):
        tensor = self._library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        return tensor.set_shared_memory(region, array.nbytes if size is None else size, offset)

    def output_in(self, region, name, size, offset=0):
        output = self.output(name)
        output.set_shared_memory(region, size, offset)
        return output

    def infer(self, model, inputs, outputs=(), client=None, binary=True, **options):
        pairs = inputs.items() if isinstance(inputs, dict) else inputs
        result = self.call(
            "infer",
            model,
            [self.tensor(name, np.asarray(array), binary) for name, array in pairs],
            outputs=[self.output(name, binary) for name in outputs] or None,
            headers={"tensorpier-client": client} if client else None,
            **options,
        )
        response = result.get_response()
        names = (
            [out.name for out in response.outputs]
            if self.door == "grpc"
            else [out["name"] for out in response["outputs"]]
        )
        return {name: result.as_numpy(name) for name in names}

    @contextmanager
    def refused(self, http_code, *phrases):
        with pytest.raises(InferenceServerException) as caught:
            yield caught
        assert caught.value.status() == (
            f"StatusCode.{_GRPC_CODES[http_code]}" if self.door == "grpc" else str(http_code)
        )
        for phrase in phrases:
            assert phrase in caught.value.message()
