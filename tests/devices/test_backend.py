"""The torch backend's copies and its reading of faults."""

import numpy as np
import pytest
import torch

from tensorpier import ElementType, OdlaStatus
from tensorpier_server.devices.discovery import select_devices
from tensorpier_server.devices.driver import open_driver
from tensorpier_server.devices.torch_staging import PART_BYTES
from tensorpier_server.spec.device import FatalDeviceError
from tests.support.arrays import assert_same_bits, floats, random_bits
from tests.support.devices import TORCH_DEVICES
from tests.support.torch_models import TORCH_CPU


@pytest.fixture(scope="module", params=TORCH_DEVICES)
def stream(request):
    stream = open_driver(select_devices([request.param], None, None)[0]).stream()
    with stream.current():
        yield stream


@pytest.mark.parametrize("element", ElementType, ids=lambda element: element.name)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (5, 7)], ids=str)
def test_every_type_comes_back_with_its_bits(stream, element, shape):
    sent = random_bits(element, shape)
    assert_same_bits(stream.download(stream.copy(stream.upload(sent)), np.empty), sent)


@pytest.mark.parametrize("size", [PART_BYTES - 1, PART_BYTES, PART_BYTES + 1, 9 * PART_BYTES + 3])
def test_tensors_larger_than_the_staging_buffers_cross_whole(stream, size):
    sent = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    first, second = stream.upload(sent), stream.upload(sent[::-1].copy())
    np.testing.assert_array_equal(stream.download(first, np.empty), sent)
    np.testing.assert_array_equal(stream.download(second, np.empty), sent[::-1])


def test_a_view_comes_back_as_it_reads(stream):
    tensor = stream.upload(floats(3, 4))
    assert stream.download(tensor.T[1:], np.empty).tolist() == floats(3, 4).T[1:].tolist()
    assert stream.download(tensor[1, 1].expand(1), np.empty).tolist() == [5]


@pytest.mark.parametrize("shape", [(2**50,), (2**62,), (2**40, 2**40)], ids=str)
def test_running_out_of_memory_is_a_refusal(stream, shape):
    stream.start_timing()
    with pytest.raises(RuntimeError) as raised:
        stream.upload(floats(1)).new_empty(shape)
    assert stream.to_client_error(raised.value).status is OdlaStatus.MEM_ERROR


def test_products_are_not_rounded_whatever_torch_started_with():
    torch.set_float32_matmul_precision("high")
    open_driver(TORCH_CPU._replace(threads=torch.get_num_threads()))
    assert not torch.backends.cuda.matmul.allow_tf32


def test_only_a_poisoned_device_is_fatal(stream):
    stream.start_timing()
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
