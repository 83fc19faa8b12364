"""Programs in this process: their names, the rules on their sizes, and what they may write to."""

import collections
import dataclasses
import gc
import sys
import threading
import weakref
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree

from tensorpier import OdlaStatus
from tensorpier_server.backends.torch import effects
from tensorpier_server.backends.torch.archive import read_program
from tensorpier_server.spec.device import FatalDeviceError
from tensorpier_server.spec.runners import Interrupt
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.torch_models import ROWS, TORCH_CPU, Function, Loaded, mlp, save

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # within torch

INVALID = OdlaStatus.INVALID_PARAM
X = torch.ones(2, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


def shapes_of(specs):
    return {name: spec.shape for name, spec in specs.items()}


class Nested(nn.Module):
    def forward(self, Tokens, parts, factor, repeats, *, mask=None, mode="add"):
        total = Tokens * factor + parts["low"][0] + 10 * parts["low"][1] + 100 * mask
        return total + repeats, None, {"rows": total.shape[0]}


def test_nested_keyword_and_constant_inputs(path):
    example = X, {"low": [X + 1, X + 2]}, 2.0, 5
    shapes = ROWS, {"low": [ROWS, ROWS]}, None, Dim.DYNAMIC, ROWS, None
    loaded = Loaded(save(path, Nested(), *example, mask=X + 3, mode="add", shapes=shapes))
    tensors = ["Tokens", "parts.low.0", "parts.low.1", "mask"]
    assert shapes_of(loaded.signature.inputs) == {**dict.fromkeys(tensors, (-1, 4)), "repeats": ()}
    x = floats(3, 4)
    answer = loaded({**{name: x + step for step, name in enumerate(tensors)}, "repeats": np.array(7)})
    assert list(answer) == ["output0", "output2.rows"]
    np.testing.assert_array_equal(answer["output0"], 113 * x + 328)
    assert answer["output2.rows"] == 3


def test_outputs_keep_the_names_of_classes_that_are_not_installed(path):
    class Output(collections.OrderedDict):
        """Registered as transformers registers a ModelOutput."""

    @dataclasses.dataclass
    class Boxes:
        corners: torch.Tensor
        absent: None = None

    pair = collections.namedtuple("Pair", "low high")
    _pytree.register_pytree_node(
        Output,
        lambda output: (list(output.values()), list(output)),
        lambda values, names: Output(zip(names, values, strict=True)),
        serialized_type_name="elsewhere.Output",
    )
    torch.export.register_dataclass(Boxes, serialized_type_name="elsewhere.Boxes")
    _pytree._register_namedtuple(pair, serialized_type_name="elsewhere.Pair")
    save(path, Function(lambda x: Output(logits=x + 1, states=(x + 2, pair(x + 3, x + 4)), boxes=Boxes(x + 5))), X)
    for kind in (Output, Boxes, pair):
        _pytree._deregister_pytree_node(kind)
    answer = Loaded(path)({"x": np.zeros((1, 4), np.float32)})
    names = ["logits", "states.0", "states.1.low", "states.1.high", "boxes.corners"]
    assert {name: array[0, 0] for name, array in answer.items()} == {name: at for at, name in enumerate(names, 1)}


class Two(nn.Module):
    def forward(self, a, b):
        return a.sum() + b.sum() + (1 if a.shape[1] * b.shape[1] < 100 else 2)


@pytest.fixture(scope="module")
def constrained(tmp_path_factory):
    rows = Dim("rows", min=3, max=9)
    shapes = {0: rows, 1: Dim.DYNAMIC}, {0: 2 * rows + 1, 1: Dim.DYNAMIC}
    path = tmp_path_factory.mktemp("sizes") / "model.pt2"
    return Loaded(save(path, Two(), torch.ones(4, 5), torch.ones(9, 6), shapes=shapes))


@pytest.mark.parametrize(
    ("a", "b", "phrase"),
    [
        ((2, 2), (5, 2), "axis 0 of input 'a' to be at least 3, but [2, 2] came for 'a'"),
        ((10, 2), (21, 2), "axis 0 of input 'a' to be at most 9"),
        ((4, 2), (11, 2), "axis 0 of input 'b' to equal 1 + 2*axis 0 of input 'a'"),
        ((4, 10), (9, 10), "< 100, as it was when exported"),
    ],
)
def test_sizes_that_the_export_rules_out(constrained, a, b, phrase):
    assert phrase in refusal(INVALID, constrained, {"a": floats(*a), "b": floats(*b)})


def test_sizes_at_the_ends_of_their_ranges(constrained):
    for a, b in [((3, 1), (7, 99)), ((9, 0), (19, 1))]:
        due = floats(*a).sum() + floats(*b).sum() + 1
        assert constrained({"a": floats(*a), "b": floats(*b)})["output0"] == due


def test_a_size_that_is_only_derived(path):
    loaded = Loaded(save(path, Function(lambda x: x + 1), torch.ones(6), shapes=({0: 3 * Dim("n")},)))
    assert loaded({"x": floats(9)})["output0"].shape == (9,)
    assert "3 * n + 0" in refusal(INVALID, loaded, {"x": floats(10)})
    assert not loaded.description.shape_rules.allow_chunks({"x": (9,)}, 9)


def test_a_request_is_sliced_only_if_every_part_passes_the_guards(path):
    module = Function(lambda x: x + 1 if x.shape[0] * x.shape[1] > 12 else x)
    rules = Loaded(
        save(path, module, torch.ones(4, 5), shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    ).description.shape_rules
    assert (rules.allow_chunks({"x": (4, 13)}, 4), rules.allow_chunks({"x": (4, 5)}, 4)) == (True, False)


def _in_no_grad(x, state):
    with torch.no_grad():
        return x.add_(1) + state.add_(1)


WRITERS = {
    "directly": lambda x, state: x.add_(1) + state.add_(1),
    "through views": lambda x, state: x[:, :].t().add_(1).t() + state.view(-1).unbind()[0].add_(1),
    "through ops that may return their argument": lambda x, state: (
        nn.functional.dropout(x, training=False).add_(1) + state.float().contiguous().add_(1)
    ),
    "in a block": _in_no_grad,
}


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("how", WRITERS)
def test_every_run_starts_from_the_exported_state_and_leaves_its_input(path, how, decompose):
    save(path, Function(WRITERS[how], state=torch.zeros(1)), X.clone(), decompose=decompose)
    loaded, x = Loaded(path, TORCH_CPU), torch.zeros(3, 4)
    first, second = (loaded({"x": x})["output0"] for _ in range(2))
    assert (first.unique().tolist(), second.unique().tolist(), x.any()) == ([2], [2], False)


def test_only_what_may_be_written_is_copied(path):
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
    for training, due in [(False, set()), (True, {"running_mean", "running_var", "num_batches_tracked"})]:
        save(path, Function(lambda x, layers: layers(x), layers=layers.train(training)), X, shapes=None)
        written = effects.written_placeholders(read_program(path, "cpu").exported.graph_module)
        assert {node.name.removeprefix("b_layers_1_") for node in written} == due


def test_weights_and_devices_inside_the_graph_move_to_the_device(path):
    module = Function(lambda x, layer: layer(x).to("cpu") + torch.arange(4), layer=nn.Linear(4, 4))
    loaded = Loaded(save(path, module, X), TORCH_CPU._replace(torch_device="meta"))
    assert loaded({"x": torch.ones(3, 4, device="meta")})["output0"].device.type == "meta"


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.bool_, np.complex64])
def test_types_and_layouts_cross_to_numpy(path, dtype):
    loaded = Loaded(save(path, Function(lambda x: x.t()), X.to(getattr(torch, np.dtype(dtype).name))))
    for rows in (0, 1, 3):
        x = floats(rows, 4).astype(dtype)
        x.flags.writeable = False
        np.testing.assert_array_equal(loaded({"x": x})["output0"], x.T, strict=True)


def test_a_run_stops_between_nodes(path):
    def count(x):
        return torch.while_loop(lambda done: done < x, lambda done: (done + 1,), (torch.zeros_like(x),))[0]

    loaded, interrupt = Loaded(save(path, Function(count), torch.tensor(3), shapes=None)), Interrupt()
    threading.Timer(0.05, interrupt.request).start()
    refusal(OdlaStatus.TIMEOUT, loaded, {"x": np.array(2**62)}, interrupt)
    assert loaded({"x": np.array(4)})["output0"] == 4


def test_only_a_device_assert_is_fatal(path):
    def checked(x):
        torch._assert_async((x > -5).all(), "device-side assert triggered")
        torch._assert_async((x > 0).all(), "it must be positive")
        return x + 1

    loaded = Loaded(save(path, Function(checked), X))
    assert "input 'x': it must be positive" in refusal(INVALID, loaded, {"x": -X.numpy()})
    with pytest.raises(FatalDeviceError):
        loaded({"x": -9 * X.numpy()})


def test_two_threads_run_one_program_at_once(path, threads):
    loaded = Loaded(save(path, Function(lambda x, state: state.add_(x.sum()) * x, state=torch.zeros(1)), X))
    inputs = [floats(1 + step % 3, 4) + step for step in range(200)]
    for x, answer in zip(inputs, threads.map(lambda x: loaded({"x": x})["output0"], inputs), strict=True):
        np.testing.assert_array_equal(answer, x.sum() * x)


def test_weights_go_with_their_runner_and_need_no_collection(path):
    save(path, Function(lambda x, layer: layer(x) + X[0], layer=nn.Linear(4, 4)), X)
    gc.disable()
    try:
        loaded = Loaded(path)
        loaded({"x": X.numpy()})
        weights = [weakref.ref(tensor.untyped_storage()) for tensor in loaded.forms.eager.arguments[:3]]
        del loaded
        assert [weight() is None for weight in weights] == [True] * 3
    finally:
        gc.enable()


def test_other_files_are_refused_with_the_reason(path):
    torch.save(mlp().state_dict(), path)
    assert "checkpoint or state_dict" in refusal(INVALID, Loaded, path)
    whole = save(path, mlp(), X).read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert "not an archive" in refusal(INVALID, Loaded, path)


def test_an_archive_in_another_format_says_to_export_again(path, tmp_path):
    with zipfile.ZipFile(save(tmp_path / "now.pt2", mlp(), X)) as source, zipfile.ZipFile(path, "w") as later:
        for name in source.namelist():
            later.writestr(name, b"7" if name.endswith("/archive_version") else source.read(name))
    assert "is version 7; export the model again" in refusal(INVALID, Loaded, path)
    with zipfile.ZipFile(path, "w") as earlier:
        earlier.writestr("serialized_exported_program.json", "{}")
    assert "torch 2.7 and earlier; export the model again" in refusal(INVALID, Loaded, path)


def test_without_torch_the_load_says_what_to_install(path, monkeypatch):
    path.touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "tensorpier[torch]" in refusal(OdlaStatus.DL_ERROR, Loaded, path)
