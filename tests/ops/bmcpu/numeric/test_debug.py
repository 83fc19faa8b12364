import numpy as np
import pytest

from tensorpier.protocol.element_types import ElementType
from tests.ops.calls import run


@pytest.mark.parametrize("shape", [(), (2**40, 0), (3, 5), (500, 999)])
@pytest.mark.parametrize("element", [element for element in ElementType if element is not ElementType.BYTES])
def test_every_bit_is_copied(element, shape):
    raw = np.random.default_rng(0).bytes(int(np.prod(shape)) * element.dtype.itemsize)
    [output] = run("debug", [np.frombuffer(raw, element.dtype).reshape(shape)])
    assert (output.dtype, output.shape, output.tobytes()) == (element.dtype, shape, raw)


def test_strings_are_copied():
    assert run("debug", [np.array([b"tap", b""], object)])[0].tolist() == [b"tap", b""]


def test_the_labels_change_nothing_and_no_file_appears(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {"tensor_id": -5, "tensor_dtype": 99, "from_layer_id": 2**31 - 1, "from_layer_type": -1}
    assert run("debug", [[1.5]], **labels)[0].tolist() == [1.5]
    assert not list(tmp_path.iterdir())
