"""A run that fails is explained by what the client sent, and not by ONNX Runtime's source code."""

import re

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import tensorpier
from tests.support.keyed_server import refusal
from tests.support.onnx_models import FLOAT, INT64, model, node, save, value
from tests.support.server import Server
from tests.support.stock_client import StockClient

SOURCE_CODE = re.compile(r"\.(cc|h):\d|onnxruntime|::|was false|Status Message|Non-zero|tensorpier_|dim_param")
INVALID = tensorpier.OdlaStatus.INVALID_PARAM
# Each node, with shapes that pass the model's signature and that its kernel refuses.
MISFITS = {
    "Add": ({}, [2, 3], [2, 4]),
    "MatMul": ({}, [2, 3], [4, 2]),
    "Gemm": ({}, [2, 3], [4, 2]),
    "Concat": ({"axis": 0}, [2, 3], [2, 4]),
    "Conv": ({}, [1, 2, 4, 4], [1, 3, 3, 3]),
    "Einsum": ({"equation": "ij,jk->ik"}, [2, 3], [4, 2]),
    "LayerNormalization": ({}, [2, 3], [5]),
    "Reshape": ({}, [2, 3], [2]),
    "Expand": ({}, [2, 3], [2]),
    "Tile": ({}, [2, 3], [3]),
}
TAKE_A_SHAPE = ("Reshape", "Expand", "Tile")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("misfits")
    for op, (attributes, a, b) in MISFITS.items():
        second = value("b", INT64 if op in TAKE_A_SHAPE else FLOAT, [None] * len(b))
        inputs = [value("a", FLOAT, [None] * len(a)), second]
        built = model([node(op, ["a", "b"], ["y"], **attributes)], inputs, [value("y", FLOAT, None)])
        save(built, folder / f"{op}.onnx")
    minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with Server("--models", folder, "--model", f"minilm={minilm}") as running:
        yield running


def tokens(*lengths):
    names = "input_ids", "attention_mask", "token_type_ids"
    return {name: np.ones((1, length), np.int64) for name, length in zip(names, lengths, strict=True)}


@pytest.mark.parametrize(
    ("lengths", "reason"),
    [((4, 8, 8), "'sequence_length' is 4 in"), ((8, 8, 4), "but 4 in 'token_type_ids'"), ((600, 600, 600), "512")],
)
def test_minilm_names_its_inputs_and_their_lengths(server, pier, door, lengths, reason):
    inputs = tokens(*lengths)
    expected = [reason, *(f"{name!r} of shape {list(array.shape)}" for name, array in inputs.items())]
    message = refusal(INVALID, pier.infer, "minilm", inputs)
    assert all(phrase in message for phrase in expected), message
    assert not SOURCE_CODE.search(message), message
    stock = StockClient(server, door)
    with stock.refused(400, *expected):
        stock.infer("minilm", inputs)
    assert refusal(INVALID, lambda: list(pier.stream("minilm", inputs))) == message
    assert pier.infer("minilm", tokens(8, 8, 8))["last_hidden_state"].shape == (1, 8, 384)


@pytest.mark.parametrize("op", MISFITS)
def test_a_kernels_refusal_names_its_node_and_the_inputs(server, op):
    _, a, b = MISFITS[op]
    inputs = {"a": np.ones(a, np.float32), "b": np.full(b, 5, np.int64 if op in TAKE_A_SHAPE else np.float32)}
    with server.client("http") as pier:
        message = refusal(INVALID, pier.infer, op, inputs)
    assert f"the {op} node failed: " in message
    assert message.endswith(f"was given 'a' of shape {a}, 'b' of shape {b}")
    assert not SOURCE_CODE.search(message), message
