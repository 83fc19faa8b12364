"""Stock `tritonclient` over either door, so that every server meets the same client."""

import contextlib
from functools import partial

import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

TIMEOUT_SECONDS = 60  # the HTTP client's default
_LIBRARIES = {"http": tritonclient.http, "grpc": tritonclient.grpc}


def tensors(door, arrays, binary=True):
    as_json = {} if binary else {"binary_data": False}
    return [
        _LIBRARIES[door]
        .InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        .set_data_from_numpy(array, **as_json)
        for name, array in arrays.items()
    ]


@contextlib.contextmanager
def connect(server, door, key=None, grpc_deadline=None, binary=True):
    """Gives `infer(model, tensors)`, for the calling thread only."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    if not binary:
        headers["content-type"] = "application/json"
    deadline = {"client_timeout": grpc_deadline} if door == "grpc" else {}
    with _LIBRARIES[door].InferenceServerClient(server.addresses[door]) as client:
        yield partial(client.infer, headers=headers, **deadline)


def device_seconds(reply):
    """None unless the reply came from tensorpier over HTTP."""
    if not isinstance(reply, tritonclient.http.InferResult):
        return None
    microseconds = reply.get_response().get("parameters", {}).get("device_time_us")
    return None if microseconds is None else microseconds / 1e6
