"""The proof that a program's rows are independent. Each program that is proved is also run, whole and row by row."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.description import RowVerdict
from tensorpier_server.spec.jobs import LENGTH
from tensorpier_server.spec.model_settings import ModelSettings
from tests.support.arrays import floats
from tests.support.torch_models import Function, Loaded, save

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # within torch

SIDE = 4  # of every axis, and the number of rows too, so that no mistake shows as a shape that does not fit
SHAPE = (SIDE, SIDE, SIDE)
torch.manual_seed(0)
W = torch.randn(SIDE, SIDE)


def _cnn():
    stages = [nn.Unflatten(1, (1, SIDE)), nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    return nn.Sequential(*stages, nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3))


def _attention(x, w):
    heads = functional.layer_norm(x @ w, [SIDE]).view(x.shape[0], SIDE, 2, 2).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads)
    return (heads @ heads.transpose(-1, -2)).softmax(-1), mixed.permute(0, 2, 1, 3).reshape(x.shape[0], -1)


def _moves(x, w):
    with torch.no_grad():
        first, second = torch.cat([w[:1].expand(x.shape[0], 1, -1), x[:, 1:]], 1).chunk(2, -1)
    return torch.stack([first, second], 1).unsqueeze(-1).mean((2, 3)), functional.pad(x, (1, 1)).max(2).indices


def _in_no_grad(x, w):
    with torch.no_grad():
        return x.cumsum(0)


def _numbers(x):
    return torch.arange(x.shape[0])


def _own_rows(x, w):
    columns = torch.arange(SIDE).flip(0)[None]
    return x[_numbers(x)[:, None], columns], x[_numbers(x), x[:, 0].argmax(1)], w[x.argmax(-1)], x[:, :, columns[0]]


def _folded(x, w):
    heads = torch.bmm(x.reshape(-1, 2, SIDE), w.view(2, SIDE, 2).repeat(x.shape[0], 1, 1))
    return heads.gather(2, heads.argsort(2)).reshape(x.shape[0], -1).max(w[0, 0])


def _mixed_through_a_view(x, w):
    y = x.erfinv().nan_to_num().scatter(1, x.argsort(1), x)
    y[:, 0].add_(y[:, 1].softmax(0))
    return y


def _shifted_in_place(x, w):
    numbers = _numbers(x)
    numbers[:].sub_(1)
    return x[numbers]


def _checked(x, w):
    torch._assert_async((x < 100).all())
    return x + 1


MIXED = {
    "softmax": lambda x, w: x.softmax(0),
    "negative axis": lambda x, w: x - x.mean(-3),
    "all axes": lambda x, w: x / x.sum(),
    "flip": lambda x, w: x.flip(0),
    "flat roll": lambda x, w: x.roll(1),
    "training": lambda x, w: functional.batch_norm(x, None, None, training=True),
    "in a block": _in_no_grad,
    "transposed": lambda x, w: x.transpose(0, 1).softmax(1).transpose(0, 1),
    "folded": lambda x, w: x.flatten().cumsum(0).view(x.shape),
    "rows with rows": lambda x, w: (x[:, 0] @ x[:, 1].T) @ x[:, 2],
    "attention over rows": lambda x, w: functional.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 2]),
    "broadcast across": lambda x, w: (x[:, 0, :1] * x[:, 0, 0]).sum(1),
    "behind an unknown op": lambda x, w: torch.fft.fft(x).real.softmax(0),
    "behind control flow": lambda x, w: torch.cond(w.sum() > 0, torch.sin, torch.cos, (x,)).softmax(0),
    "behind a use of the count": lambda x, w: (x / x.shape[0]).cumsum(0),
    "through a view": _mixed_through_a_view,
}
UNKNOWN = {
    "count as a value": lambda x, w: x / x.shape[0],
    "count as a fill": lambda x, w: x + torch.full((x.shape[0], 1, 1), x.shape[0]),
    "position": lambda x, w: x + torch.arange(x.shape[0])[:, None, None],
    "first row": lambda x, w: x + x[0],
    "row numbers as output": lambda x, w: _numbers(x),
    "row numbers into a table": lambda x, w: w[_numbers(x)],
    "row numbers as columns": lambda x, w: x[_numbers(x), _numbers(x)],
    "row numbers into folded rows": lambda x, w: x.flatten(0, 1)[_numbers(x)],
    "row numbers in a type that wraps around": lambda x, w: x[_numbers(x).to(torch.int8).long()],
    "row numbers from -1": lambda x, w: x[torch.arange(-1, x.shape[0] - 1)],
    "shifted row numbers": lambda x, w: x[_numbers(x) - 1],
    "row numbers shifted in place": _shifted_in_place,
    "flipped row numbers": lambda x, w: x[_numbers(x).flip(0)],
    "rows repeated": lambda x, w: x.repeat(2, 1, 1).view(x.shape[0], -1),
    "copies that do not follow the rows": lambda x, w: w[0].repeat(2, x.shape[0]).flatten().view(x.shape[0], -1),
    "gathered across rows": lambda x, w: x.gather(0, (x > 0).long() * 0),
    "gathered from a table by position": lambda x, w: w.gather(1, x.argmax(-1)),
    "gathered from folded rows": lambda x, w: x.flatten(0, 1).gather(1, x.argmax(-1)),
    "reshaped in place of a transpose": lambda x, w: x.transpose(0, 1).flatten().view(x.shape),
    "folded output": lambda x, w: x.flatten(0, 1),
    "axis 0 behind an op that moves the rows away": lambda x, w: x.movedim(0, 1).softmax(0).movedim(1, 0),
    "mixed rows that reach no output": _checked,
    "shifted": lambda x, w: functional.pad(x, (0, 0, 0, 0, 1, -1)),
    "gathered": lambda x, w: x[x[:, 0, 0].long().clamp(0, 0)],
    "random": lambda x, w: functional.dropout(x, training=True),
    "one memory for all rows": lambda x, w: (w + 0).expand(x.shape).masked_fill_(x > 0, 0) + 0,
    "shared output": lambda x, w: (x + 1, w + 1),
}


def loaded_from(tmp_path, module, decompose=False):
    shapes = ({0: Dim.DYNAMIC},)
    return Loaded(save(tmp_path / "model.pt2", module.eval(), torch.randn(SHAPE), shapes=shapes, decompose=decompose))


@pytest.mark.parametrize(
    ("module", "decompose"),
    [
        (Function(lambda x, layers: layers(x), layers=_cnn()), False),
        (Function(lambda x, layers: layers(x), layers=_cnn()), True),
        (Function(_attention, w=W), False),
        (Function(_attention, w=W), True),
        (Function(_moves, w=W), False),
        (Function(_own_rows, w=W), False),
        (Function(_folded, w=W), False),
        (Function(lambda x, w: x @ w[:, : (w[0, 0] * 0 + 2).long().item()], w=W), False),
        (Function(lambda x, table: table(x.argmax(-1)).sigmoid(), table=nn.Embedding(SIDE, 3)), False),
    ],
)
def test_proved_rows_are_independent(tmp_path, module, decompose):
    loaded = loaded_from(tmp_path, module, decompose)
    assert loaded.description.rows is RowVerdict.INDEPENDENT, loaded.description.rows_reason
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    alone = [loaded({"x": row[None]}) for row in x]
    for name, whole in loaded({"x": x}).items():
        np.testing.assert_allclose(np.concatenate([outputs[name] for outputs in alone]), whole, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded")
@pytest.mark.parametrize("name", [*MIXED, *UNKNOWN])
def test_the_rest_are_not_proved(tmp_path, name):
    description = loaded_from(tmp_path, Function((MIXED | UNKNOWN)[name], w=W)).description
    assert description.rows is (RowVerdict.MIXED if name in MIXED else RowVerdict.UNKNOWN)
    assert description.rows_reason.startswith(("node '", "output '"))


class _Masked(nn.Module):
    def forward(self, x, mask):
        return x * mask[_numbers(x)]


def test_inputs_may_each_have_their_own_symbol_for_the_rows(tmp_path):
    shapes = ({0: Dim("batch")}, {0: Dim("other")})
    loaded = Loaded(save(tmp_path / "model.pt2", _Masked(), torch.ones(3, 2), torch.ones(4, 2), shapes=shapes))
    model = Model("m", "1", loaded.description, ModelConfig(), Counters(), 2**20)
    assert [model.job([("x", floats(2, 2)), ("mask", floats(rows, 2))], []).by_rows for rows in (2, 3)] == [True, False]


@pytest.mark.parametrize("function", [lambda x: x.squeeze(1).softmax(-1), lambda x: x[:, :1] + x[:, :2].reshape(-1, 2)])
def test_the_proof_does_not_cover_a_free_size_of_1(tmp_path, function):
    def job(length, **declared):
        model = Model("m", "1", loaded.description, ModelConfig(**declared), Counters(), 2**20)
        return model.job([("x", floats(2, length))], [])

    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    loaded = Loaded(save(tmp_path / "model.pt2", Function(function), torch.ones(3, 4), shapes=shapes))
    first, second = (loaded({"x": np.float32([[1], [neighbour]])})["output0"][0] for neighbour in (2, 3))
    assert (first != second).any()
    assert (job(1).by_rows, job(3).by_rows, job(3).private) == (False, True, False)
    declared = job(1, max_batch_size=8, dynamic_batching=True)
    assert (declared.by_rows, declared.private, declared.may_chunk) == (True, True, False)


def test_the_padded_length_is_followed_to_each_axis_of_the_outputs(tmp_path):
    def function(x):
        return {
            "map": x @ x.transpose(1, 2),
            "channels": x.transpose(1, 2),
            "pooled": x.sum(1),
            "twice": torch.cat([x, x], 1),
        }

    shapes = (dict.fromkeys(range(3), Dim.DYNAMIC),)
    loaded = Loaded(save(tmp_path / "model.pt2", Function(function), torch.ones(3, 4, 5), shapes=shapes))
    config = ModelConfig(settings=ModelSettings(pad_inputs="x"))
    model = Model("m", "1", loaded.description, config, Counters(), 2**20)
    expected = {"map": (-1, LENGTH, LENGTH), "channels": (-1, -1, LENGTH), "pooled": (-1, -1)}
    assert model.target.padding.outputs == expected
    assert [model.job([("x", floats(2, 6, 6))], wanted).length for wanted in (["map"], ["twice"], [])] == [6, 0, 0]
