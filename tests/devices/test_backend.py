"""The torch backend's copies and its reading of faults."""

import numpy as np
import pytest
import torch

from tensorpier import ElementType, OdlaStatus
from tensorpier_server.devices.discovery import select_devices
from tensorpier_server.devices.driver import NumpyStream, open_driver
from tensorpier_server.spec.device import FatalDeviceError
from tests.support.arrays import assert_same_bits, floats, random_bits
from tests.support.devices import TORCH_DEVICES
from tests.support.torch_models import TORCH_CPU


@pytest.fixture(scope="module", params=TORCH_DEVICES)
def stream(request):
    stream = open_driver(select_devices([request.param], None, None)[0]).stream()
    with stream.current():
        yield stream


def fetch(stream, tensor):
    array = stream.download(tensor, np.empty)
    stream.record().synchronize()
    return array


@pytest.mark.parametrize("element", ElementType, ids=lambda element: element.name)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (5, 7)], ids=str)
def test_every_type_comes_back_with_its_bits(stream, element, shape):
    sent = random_bits(element, shape)
    assert_same_bits(fetch(stream, stream.copy(stream.upload(sent))), sent)


@pytest.mark.parametrize("element", [ElementType.FP32, ElementType.BF16, ElementType.INT64], ids=lambda each: each.name)
@pytest.mark.parametrize("lengths", [[3, 3], [3, 1, 2], [9000], [9000, 9000, 9000], [9000, 8500], [9000, 2]], ids=str)
def test_a_batch_is_joined_and_padded_on_its_way_to_the_device(stream, element, lengths):
    parts = [random_bits(element, (rows, length)) for rows, length in enumerate(lengths, 1)]
    # As a socket may leave them.
    unaligned = [np.ndarray(part.shape, part.dtype, b"x" + part.tobytes(), 1) for part in parts]
    padded = [np.pad(part, [(0, 0), (0, max(lengths) - part.shape[1])], constant_values=7) for part in parts]
    for each in (stream, NumpyStream()):
        joined = fetch(each, each.upload(*unaligned, pad_value=7))
        assert joined.flags.aligned
        assert_same_bits(joined, np.concatenate(padded))


@pytest.mark.parametrize("exact", [True, False])
def test_convolutions_may_use_tf32_unless_exact_fp32_is_set(exact):
    open_driver(TORCH_CPU._replace(threads=torch.get_num_threads(), exact_fp32=exact))
    assert torch.backends.cudnn.allow_tf32 != exact
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_view_comes_back_as_it_reads(stream):
    tensor = stream.upload(floats(3, 4))
    assert fetch(stream, tensor.T[1:]).tolist() == floats(3, 4).T[1:].tolist()
    assert fetch(stream, tensor[1, 1].expand(1)).tolist() == [5]


@pytest.mark.parametrize("shape", [(2**50,), (2**62,), (2**40, 2**40)], ids=str)
def test_running_out_of_memory_is_a_refusal(stream, shape):
    with pytest.raises(RuntimeError) as raised:
        stream.upload(floats(1)).new_empty(shape)
    assert stream.to_client_error(raised.value).status is OdlaStatus.MEM_ERROR


def test_products_are_not_rounded_whatever_torch_started_with():
    torch.set_float32_matmul_precision("high")
    open_driver(TORCH_CPU._replace(threads=torch.get_num_threads()))
    assert not torch.backends.cuda.matmul.allow_tf32


def test_only_a_poisoned_device_is_fatal(stream):
    assert (
        stream.to_client_error(torch.AcceleratorError("invalid configuration argument")).status
        is OdlaStatus.INVALID_PARAM
    )
    assert isinstance(
        stream.to_client_error(RuntimeError("CUDA error: device-side assert triggered")), FatalDeviceError
    )
    unsuited = torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
    assert stream.to_client_error(unsuited).status is OdlaStatus.DL_ERROR
    mistake = RuntimeError("the sizes of the tensors must match")
    assert stream.to_client_error(mistake) is mistake


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_host_ops_run_while_the_device_is_held(server_on, device, threads):
    server = server_on(device)
    with server.client("http") as pier:
        pier.run_op("relu", [floats(2)])
        server.worker(device).suspend()
        try:
            held = threads.submit(pier.run_op, "relu", [floats(2)])
            assert pier.run_op("topk", [floats(4)], {"k": 1})[0].tolist() == [3]
            assert not held.done()
        finally:
            server.worker(device).resume()
        assert held.result()[0].tolist() == [0, 1]
