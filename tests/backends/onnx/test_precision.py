"""`precision` and `compile` on ONNX models. Where the CPU lacks 16-bit kernels, ONNX Runtime emulates FP16's."""

import logging

import numpy as np
import onnx
import pytest
from onnx import helper

from tensorpier import OdlaStatus
from tensorpier_server.backends.onnx import precision
from tests.support.keyed_server import refusal
from tests.support.onnx_models import FLOAT, INT64, model, node, scale, value
from tests.support.onnx_runners import CPU, load_file, load_model, run

TABLE, TURN = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((600, 64), (64, 8)))
IDS = np.array([5, 599])


def encoder(table=TABLE, product=None):
    nodes = [node("Gather", ["table", "ids"], ["words"]), product or node("MatMul", ["words", "turn"], ["turned"])]
    inputs = [value("ids", INT64, ["batch"]), value("bias", FLOAT, ["batch", 8])]
    nodes.append(node("Add", ["turned", "bias"], ["y"]))
    return model(nodes, inputs, [value("y", FLOAT, ["batch", 8])], table=table, turn=TURN)


def error_of(runner, table=TABLE):
    y, exact = run(runner, ids=IDS, bias=np.ones((2, 8), np.float32))["y"], table[IDS] @ TURN + 1
    assert y.dtype == np.float32
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


@pytest.fixture
def with_kernels(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(precision, "cpu_has_kernels", lambda _: True)


@pytest.mark.slow
def test_fp16_is_converted_once_for_each_content_and_stays_guarded(with_kernels, tmp_path, monkeypatch):
    (path := tmp_path / "model/model.onnx").parent.mkdir()
    device = CPU._replace(cache=tmp_path / "cache")
    onnx.save(encoder(), path, save_as_external_data=True, location="weights")
    first = load_file(path, device, precision="fp16")
    assert first.signature == load_file(path).signature
    assert "input 'ids'" in refusal(OdlaStatus.INVALID_PARAM, run, first, ids=IDS + 1, bias=np.ones((2, 8), np.float32))
    with monkeypatch.context() as patch:
        patch.delattr(precision, "_convert_into")
        assert 1e-5 < error_of(load_file(path, device, precision="fp16")) < 2e-3
    with path.with_name("weights").open("r+b") as weights:
        weights.write((TABLE * 1.01).tobytes())
    assert 1e-5 < error_of(load_file(path, device, precision="fp16"), TABLE * 1.01) < 2e-3
    assert len(list(device.cache.rglob("model.onnx"))) == 1
    assert 1e-5 < error_of(first) < 2e-3


@pytest.mark.slow
def test_fp16_converts_weights_that_are_listed_as_inputs(with_kernels, tmp_path):
    built = encoder()
    built.graph.input.append(value("turn", FLOAT, TURN.shape))
    assert 1e-5 < error_of(load_model(built, tmp_path, precision="fp16")) < 2e-3


def test_a_model_that_overflows_fp16_runs_in_fp32(with_kernels, tmp_path, caplog):
    assert error_of(load_model(encoder(TABLE * 1e6), tmp_path, precision="fp16"), TABLE * 1e6) < 1e-6
    assert "does not run in FP16" in caplog.text and "output 'y'" in caplog.text


def test_bf16_rounds_the_products(with_kernels, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(precision._BF16_PRODUCTS, "Einsum", 28)  # the one product that the CPU's provider has in BF16
    built = encoder(product=node("Einsum", ["words", "turn"], ["turned"], equation="ij,jk->ik"))
    built.opset_import[0].CopyFrom(helper.make_opsetid("", 28))
    assert 1e-4 < error_of(load_model(built, tmp_path, precision="bf16")) < 2e-2, caplog.text


def test_bf16_says_when_it_has_nothing_to_convert(with_kernels, tmp_path, caplog):
    assert run(load_model(scale(1.001), tmp_path, precision="bf16"), x=np.ones((1, 1), np.float32))["y"] > 1
    assert "no product that can take BF16" in caplog.text


@pytest.mark.parametrize("bits", ["fp16", "bf16"])
def test_a_cpu_without_the_kernels_says_so(bits, tmp_path, caplog):
    if precision.cpu_has_kernels(bits):
        pytest.skip(f"this CPU has {bits} kernels")
    assert error_of(load_model(encoder(), tmp_path, precision=bits)) < 1e-6
    assert f"no {bits.upper()} matrix kernels" in caplog.text


def test_options_that_do_not_apply_are_logged(with_kernels, tmp_path, caplog):
    assert error_of(load_model(encoder(), tmp_path, uploaded=frozenset(), precision="fp16", compile=True)) < 1e-6
    assert "compile does not apply" in caplog.text and "precision does not apply" in caplog.text
