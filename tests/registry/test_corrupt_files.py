"""A model file with any one byte wrong either loads or is refused with a reason."""

import random

from tensorpier import OdlaError
from tensorpier_server.backends.onnx import loader
from tensorpier_server.spec.backends import ONNX_RUNTIME
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tests.support import onnx_models


def test_a_wrong_byte_is_never_an_internal_error(tmp_path):
    chance, path, refusals = random.Random(0), tmp_path / "model.onnx", []
    whole = onnx_models.add_and_subtract().SerializeToString()
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + chance.randbytes(1) + whole[position + 1 :])
        try:
            loader.load(
                ModelFile(ONNX_RUNTIME, path, len(whole), frozenset()),
                ModelOptions(),
                Device("cpu", "cpu", 1, 2**30, 2**26),
            )
        except OdlaError as refusal:
            refusals.append(str(refusal))
    assert any("not UTF-8" in refusal for refusal in refusals)
