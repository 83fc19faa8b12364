"""What ONNX and ONNX Runtime cannot do, and what the caller is told of it."""

import os

import numpy as np
import onnx
import pytest

from tensorpier import OdlaStatus
from tensorpier_server.backends.onnx import loader
from tensorpier_server.spec.backends import ONNX_RUNTIME
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Scope
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.onnx_models import FLOAT, INT64, model, node, save, scale, unloadable, value

FILL = model([node("ConstantOfShape", ["shape"], ["y"])], [value("shape", INT64, [None])], [value("y", FLOAT, None)])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model/model.onnx"


def load(path):
    return loader.load(ModelFile(ONNX_RUNTIME, path, 100_000), ModelOptions(), Device("cpu", "cpu", 1, 2**30, 2**26))[0]


def run(runner, **inputs):
    return runner.run(inputs, ("y",), None, Scope(Interrupt(), np.empty, PrepackCache()))["y"]


def save_with_weights(path):
    built = model([node("Add", ["x", "w"], ["y"])], [value("x", FLOAT, [1])], [value("y", FLOAT, None)], w=floats(5000))
    onnx.save(built, path, save_as_external_data=True, location="weights")
    return built


@pytest.mark.parametrize("name", ["../weights", "{tmp_path}/weights"])
def test_weights_that_are_named_outside_the_folder_are_refused(path, tmp_path, name):
    built = save_with_weights(path)
    path.with_name("weights").rename(tmp_path / "weights")
    built.graph.initializer[0].external_data[0].value = name.format(tmp_path=tmp_path)
    path.write_bytes(built.SerializeToString())
    assert "path validation failed" in refusal(OdlaStatus.INVALID_PARAM, load, path)


def test_a_model_that_is_too_new_is_told_the_limit(path):
    newer_format, newer_ops = scale(2), scale(2)
    newer_format.ir_version = newer_ops.opset_import[0].version = 99
    for what, built in (("IR version", newer_format), ("opset", newer_ops)):
        save(built, path)
        message = refusal(OdlaStatus.INVALID_PARAM, load, path)
        assert message.startswith(f"it has {what} 99, and ONNX Runtime") and "reads up to" in message


def test_an_unknown_op_is_named_without_the_servers_path(path):
    save(unloadable(), path)
    message = refusal(OdlaStatus.INVALID_PARAM, load, path)
    assert "NoSuchOp" in message and str(path) not in message


def test_a_file_of_2_gib_is_told_to_use_external_data(path):
    save(scale(2), path)
    os.truncate(path, 2**31)
    assert "external data" in refusal(OdlaStatus.MEM_ERROR, load, path)


def test_a_files_name_does_not_choose_the_parser(path):
    save(scale(2), path)
    assert run(load(path.rename(path.with_suffix(".ort"))), x=np.ones((1, 1), np.float32)) == 2


@pytest.mark.parametrize(
    ("shape", "status", "phrase"),
    [
        ([2**30], OdlaStatus.MEM_ERROR, "run_memory"),
        ([2**62], OdlaStatus.MEM_ERROR, "overflows"),
        ([2**40, 2**40], OdlaStatus.MEM_ERROR, "overflows"),
        ([1] * 70, OdlaStatus.INVALID_PARAM, "dimensions"),
    ],
)
def test_a_result_that_cannot_exist_is_refused(path, shape, status, phrase):
    save(FILL, path)
    assert phrase in refusal(status, run, load(path), shape=np.array(shape))
