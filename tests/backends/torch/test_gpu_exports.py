"""Programs that were exported on a GPU, served on the CPU. They are the CPU's exports with the device renamed."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tensorpier import OdlaStatus
from tests.support.keyed_server import refusal
from tests.support.torch_models import Function, Loaded, mlp, save

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # within torch

X = torch.linspace(-1, 1, 12).reshape(3, 4)
ON_A_GPU = {
    b'{"type": "cpu", "index": null}': b'{"type": "cuda", "index": 3}',
    b'{"as_string": "cpu"}': b'{"as_string": "cuda"}',
}


def edited(path, replacements=ON_A_GPU):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy := path.with_stem("edited"), "w") as moved:
        assert next(iter(replacements)) in source.read(f"{path.stem}/models/model.json")
        for name in source.namelist():
            content = source.read(name)
            for old, new in replacements.items():
                content = content.replace(old, new)
            moved.writestr(name, content)
    return copy


def assert_gives(loaded, expected):
    got = loaded({"x": X.numpy()})["output0"]
    assert got.dtype.name == str(expected.dtype).removeprefix("torch.")
    np.testing.assert_allclose(got.astype(np.float32), expected.detach().float(), atol=0.03)


def test_a_plain_one_gives_the_same(tmp_path):
    loaded = Loaded(edited(save(tmp_path / "model.pt2", mlp(), X)))
    np.testing.assert_array_equal(loaded({"x": X.numpy()})["output0"], mlp()(X).detach())


def ends_in_16_bits(x, first, second):
    with torch.autocast("cpu", torch.float16):
        return second(first(x).relu())


def is_cast_back(x, first, second):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = first(x)
        hidden = functional.scaled_dot_product_attention(hidden[:, None], x[:, None], x[:, None])[:, 0]
    return second(hidden.float())


def has_a_block_in_fp32(x, first, second):
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        hidden = first(x)
        with torch.autocast("cpu", enabled=False):
            hidden = second(hidden.float())
        values, _ = first(hidden).max(-1)
        return values + x.sum(-1)


def with_layers(function):
    torch.manual_seed(0)
    return Function(function, first=nn.Linear(4, 4), second=nn.Linear(4, 4))


@pytest.mark.parametrize("function", [ends_in_16_bits, is_cast_back, has_a_block_in_fp32])
def test_an_autocast_block_gives_the_exported_types(tmp_path, function):
    path = save(tmp_path / "model.pt2", module := with_layers(function), X)
    assert_gives(Loaded(edited(path)), module(X))
    assert_gives(Loaded(edited(path), precision="bf16"), module(X))
    np.testing.assert_array_equal(Loaded(path)({"x": X.numpy()})["output0"], module(X).detach())


def test_one_that_was_exported_under_autocast_gives_the_exported_types(tmp_path):
    module = with_layers(lambda x, first, second: second(first(x).softmax(-1).float() + 1))
    with torch.autocast("cpu", torch.float16):
        path, expected = save(tmp_path / "model.pt2", module, X), module(X)
    assert_gives(Loaded(edited(path)), expected)
    assert_gives(Loaded(path), expected)


def test_an_op_that_only_a_gpu_has_fails_the_load(tmp_path):
    def attend(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[x[:, None, None]] * 3)[0]

    path = edited(save(tmp_path / "model.pt2", Function(attend), X), {**ON_A_GPU, b"attention_for_cpu": b"attention"})
    reason = refusal(OdlaStatus.UNSUPPORTED_OP, Loaded, path)
    assert "exported on cuda and calls aten._scaled_dot_product_flash_attention.default" in reason
