"""TorchScript models in the test's own process: names, containers, state, devices and refusals."""

import pickle
import random
import threading
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from torch import Tensor, nn

from tensorpier import OdlaStatus
from tensorpier.protocol import inference_pb
from tensorpier_server.spec.config_tensors import Listing, read_listed
from tensorpier_server.spec.runners import Interrupt
from tests.backends.torch.test_sources import Marks
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.torch_models import TORCH_CPU, Function, Loaded, save_script, tensors

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

ONE_TO_ONE = tensors("input", "x") + tensors("output", "y")


@pytest.fixture
def load(tmp_path):
    def load(module, config="", *example, **options):
        path = save_script(tmp_path / "model.pt", module, *example) if module is not None else tmp_path / "model.pt"
        message = text_format.Parse(config, inference_pb.ModelConfig())
        listing = Listing(read_listed("input", message.input), read_listed("output", message.output), 0)
        return Loaded(path, listing=listing._replace(max_batch_size=message.max_batch_size), **options)

    return load


def scripted(source, **members):
    """A module whose `forward` has this source."""
    module = torch.jit.script(Holder(**members))
    module.define(source + "\n")
    return module


class Holder(nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            self.register_buffer(name, member) if isinstance(member, Tensor) else setattr(self, name, member)
        # Modules of one type share their methods.
        setattr(self, f"unique{random.getrandbits(64)}", 0)


def number(value):
    return np.array([value], np.float32)


class Digits(nn.Module):
    def forward(self, a, b, c):
        return 100 * a + 10 * b + c, a - b


@pytest.mark.parametrize("example", [(), (torch.ones(1),) * 3], ids=["scripted", "traced"])
@pytest.mark.parametrize(
    ("listed", "places"),
    [
        ("c a b", (2, 0, 1)),
        ("X__2 Y__0 Z__1", (2, 0, 1)),
        ("p q r", (0, 1, 2)),
        ("b q r", (0, 1, 2)),
        ("p__1 q r", (0, 1, 2)),
        ("INPUT START__2 READY__1", (0, 2, 1)),
        ("b a START__2", (1, 0, 2)),
    ],
)
def test_inputs_are_matched_by_name_by_index_or_in_order(load, example, listed, places):
    model = load(Digits(), tensors("input", *listed.split()) + tensors("output", "y"), *example)
    assert model({name: number(at + 1) for name, at in zip(listed.split(), places, strict=True)})["y"] == 123


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Named(nn.Module):
    def forward(self, x):
        return Pair(x, x + 1)


@pytest.mark.parametrize(
    ("returned", "due"),
    [
        ("x, x + 1", {"second__1": 1, "first__0": 0}),
        ("x, x + 1", {"output1": 0, "output0": 1}),
        ("x, x + 1, x + 2", {"y": 0, "STATE__2": 2}),
        ("[x, x + 1]", {"p": 0, "q": 1}),
        ("x, (x + 1, [x + 2])", {"p": 0, "q": 1, "r": 2}),
        ("x, (x + 1, x + 2)", {"output1.1": 2}),
        ("None, x + 1", {"y__1": 1}),
        ("{'a': x, 'b': x + 1}", {"b": 1, "a": 0}),
        ("{'a': x, 'b': x + 1}", {"y__1": 1}),
        ("x.sum() + 3, 4.0, [5.0]", {"p": 3, "q": 4, "r": 5}),
        (Named(), {"high": 1, "low": 0}),
    ],
)
def test_outputs_are_found_in_tuples_lists_and_dicts(load, returned, due):
    module = scripted(f"def forward(self, x):\n  return {returned}") if isinstance(returned, str) else returned
    outputs = load(module, tensors("input", "x") + tensors("output", *due))({"x": number(0)})
    assert {name: array.tolist() for name, array in outputs.items()} == {name: [due[name]] for name in due}


def test_a_dict_of_inputs_may_lack_the_optional_ones(load):
    module = scripted("def forward(self, d: Dict[str, Tensor]):\n  return d['a'] - d['b'] if 'b' in d else d['a']")
    model = load(module, tensors("input", "b", more="optional: true") + tensors("input", "a") + tensors("output", "y"))
    assert model.signature.inputs["b"].optional
    assert [model(given)["y"] for given in ({"b": number(1), "a": number(5)}, {"a": number(5)})] == [4, 5]


def test_numbers_defaults_and_optional_arguments(load):
    module = scripted(
        "def forward(self, x, k: int, o: Optional[Tensor] = None, f: float = 0.5):\n"
        "  return x * k + f if o is None else o"
    )
    model = load(
        module, ONE_TO_ONE + tensors("input", "k", kind="INT32") + tensors("input", "o", more="optional: true")
    )
    given = {"x": number(2), "k": np.array([3], np.int32)}
    assert (model(given)["y"], model({**given, "o": number(9)})["y"]) == (6.5, 9)
    assert "as a int" in refusal(OdlaStatus.INVALID_PARAM, model, {**given, "k": np.ones(2, np.int32)})


def test_strings_are_lists_and_come_back_in_the_configs_shape(load):
    module = scripted("def forward(self, t: List[str]):\n  return [s + '!' for s in t], torch.tensor([len(t)])")
    listed = tensors("input", "t", kind="STRING", dims="1") + tensors("output", "loud", kind="STRING", dims="1")
    model = load(module, "max_batch_size: 4 " + listed + tensors("output", "n", kind="INT64"), device=TORCH_CPU)
    outputs = model({"t": np.array([["é".encode()], [b"a\0b"]], np.object_)})
    assert (outputs["loud"].tolist(), outputs["n"].tolist()) == ([["é!".encode()], [b"a\0b!"]], [2])
    assert model({"t": np.empty((0, 1), np.object_)})["loud"].shape == (0, 1)
    assert "UTF-8" in refusal(OdlaStatus.INVALID_PARAM, model, {"t": np.array([[b"\xff"]], np.object_)})


def test_a_traced_model_needs_no_config(load):
    layer = nn.LSTM(3, 2, batch_first=True)
    model = load(layer, "", torch.ones(2, 4, 3))
    assert [spec.metadata() for spec in model.signature.inputs.values()] == [
        {"name": "input", "datatype": "FP32", "shape": [-1, -1, -1]}
    ]
    outputs = model({"input": (x := floats(2, 5, 3))})
    assert list(outputs) == ["output0", "output1.0", "output1.1"]
    np.testing.assert_allclose(outputs["output0"], layer(torch.tensor(x))[0].detach(), atol=1e-6)


def test_outputs_that_the_config_leaves_out_are_found_by_a_run(load):
    model = load(scripted("def forward(self, x):\n  return {'best': x.argmax()}"), tensors("input", "x"))
    assert model.signature.outputs["best"].metadata() == {"name": "best", "datatype": "INT64", "shape": []}
    assert model({"x": floats(3)})["best"] == floats(3).argmax()


@pytest.mark.parametrize(
    ("source", "config", "status", "phrase"),
    [
        ("x):\n  return x", "", OdlaStatus.INVALID_PARAM, 'input [ { name: "x" data_type: TYPE_FP32'),
        ("x, z):\n  return x", ONE_TO_ONE, OdlaStatus.INVALID_PARAM, 'name: "z"'),
        ("x):\n  return x", tensors("input", "x__1"), OdlaStatus.INVALID_PARAM, "takes (x: Tensor)"),
        ("x: List[str]):\n  return x", ONE_TO_ONE, OdlaStatus.UNSUPPORTED_DATATYPE, "List[str]"),
        ("x: List[Tensor]):\n  return x", ONE_TO_ONE, OdlaStatus.UNSUPPORTED_DATATYPE, "List[Tensor]"),
        ("x):\n  return x", tensors("input", "x", kind="STRING"), OdlaStatus.UNSUPPORTED_DATATYPE, "BYTES"),
        ("x):\n  return x[7]", tensors("input", "x"), OdlaStatus.INVALID_PARAM, "output [ {"),
    ],
)
def test_a_config_that_does_not_fit_is_told_what_to_write(load, source, config, status, phrase):
    assert phrase in refusal(status, load, scripted("def forward(self, " + source), config)


@pytest.mark.parametrize(
    ("body", "status", "phrase"),
    [
        ("return x[7]", OdlaStatus.INVALID_PARAM, "out of range"),
        ("assert x.dim() == 5, 'out of memory'\n  return x", OdlaStatus.INVALID_PARAM, "out of memory"),
        ("return x.long()", OdlaStatus.UNSUPPORTED_DATATYPE, "the model returned INT64"),
        ("return x.to_sparse()", OdlaStatus.UNSUPPORTED_DATATYPE, "cannot cross the wire"),
        ("return None", OdlaStatus.INVALID_PARAM, "returned nothing"),
        ("return x.new_ones([2 ** 25, 2 ** 25])".replace("2 ** 25", str(2**25)), OdlaStatus.MEM_ERROR, "memory"),
        ("return (x > 0) @ (x > 0)", OdlaStatus.UNSUPPORTED_OP, "not implemented"),
    ],
)
def test_a_failed_run_is_a_typed_refusal_without_the_source(load, body, status, phrase):
    message = refusal(status, load(scripted(f"def forward(self, x):\n  {body}"), ONE_TO_ONE), {"x": number(1)})
    assert phrase in message and "Traceback" not in message and "\n" not in message


WRITES = [
    "self.c.add_(x)",
    "self.c += x",
    "self.c = self.c + x",
    "self.c[0] = self.c[0] + x[0]",
    "self.c.data.add_(x)",
    "self.c.view(1, 1).t().contiguous().float().add_(x)",
    "torch.dropout(self.c, 0.5, False).add_(x)",
    "torch.add(self.c, x, out=self.c)",
    "[x, self.c][1].add_(x)",
    "{'k': self.c}['k'].add_(x)",
    "held = [x]\n  held.append(self.c)\n  held[1].add_(x)",
    "(self.c if x.dim() == 1 else x).add_(x)",
    "t = x.clone()\n  for i in range(2):\n    t.add_(x)\n    t = self.c",
    "self.twin.add_(x)",
    "self.items[0].add_(x)",
    "self.items.append(x)",
    "self.n += 1",
    "self.inner.bias.add_(x)",
    "torch.batch_norm(torch.stack([x, 3 * x]), None, None, self.c, self.inner.bias, True, 0.5, 0.1, False)",
    "x.add_(1)",
]


@pytest.mark.parametrize("statement", WRITES)
def test_a_run_sees_its_own_writes_and_no_others(load, tmp_path, statement):
    count = torch.zeros(1)
    module = scripted(
        f"def forward(self, x):\n  {statement}\n"
        "  return self.inner(x) + self.c + self.n + self.items[-1] + len(self.items)",
        **{"c": count, "twin": count, "n": 0, "items": [torch.zeros(1)], "inner": nn.Linear(1, 1)},
    )
    model = load(module, ONE_TO_ONE)
    for value in (1, 2, 1):
        with torch.no_grad():
            due = torch.jit.load(tmp_path / "model.pt")(torch.tensor(number(value)))
        assert model({"x": (x := number(value))})["y"] == due.item()
        assert x == value


def test_a_write_that_the_ops_schema_does_not_announce_is_not_shared(load):
    library = torch.library.Library("quiet", "DEF")
    library.define("bump_(Tensor count) -> Tensor")
    library.impl("bump_", lambda count: count.add_(1).clone(), "CPU")

    class Bumping(Holder):
        def forward(self, x):
            return torch.ops.quiet.bump_(self.c) + x

    model = load(Bumping(c=torch.zeros(1)), ONE_TO_ONE)
    assert [model({"x": number(0)})["y"].item() for _ in range(2)] == [1, 1]


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(1)  # a trace makes it a constant

    def forward(self, x):
        return self.total.add_(x) * 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_constant_is_not_shared_either(load):
    model = load(Tally(), ONE_TO_ONE, torch.zeros(1))
    assert [model({"x": number(3)})["y"] for _ in range(3)] == [3, 3, 3]


@pytest.mark.parametrize("traced", [False, True])
def test_an_ordinary_model_runs_in_eval_mode_and_is_not_copied(load, tmp_path, traced):
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 8, 1), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 8)]
    module = nn.Sequential(*layers, nn.ReLU(inplace=True), nn.TransformerEncoderLayer(8, 2, 8)).train(not traced)
    x = floats(3, 2, 8)
    model = load(module, ONE_TO_ONE, *[torch.tensor(x)] * traced)
    np.testing.assert_allclose(model({"x": x})["y"], module.eval()(torch.tensor(x)).detach(), atol=1e-5)
    assert not model.runner.state.is_copied
    weights = sum(tensor.nbytes for tensor in module.state_dict().values())
    assert weights <= model.description.loaded_bytes < weights + 64


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_are_counted_and_not_copied(load):
    layers = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(inplace=True)))
    model = load(layers, ONE_TO_ONE)
    np.testing.assert_array_equal(model({"x": floats(2, 64)})["y"], layers(torch.tensor(floats(2, 64))))
    assert (model.description.loaded_bytes, model.runner.state.is_copied) == (64 * 64, False)


@pytest.mark.parametrize("inference_mode", [True, False])
def test_inference_mode_can_be_turned_off(load, inference_mode):
    module = scripted("def forward(self, x):\n  return torch.tensor([float(torch.is_inference(x + 1))])")
    assert load(module, ONE_TO_ONE, inference_mode=inference_mode)({"x": number(0)})["y"] == inference_mode


def test_a_model_that_was_saved_on_a_gpu(load, tmp_path):
    module = scripted(
        "def forward(self, x):\n"
        "  ones = torch.ones(1, device=torch.device('cuda:1')) + torch.ones(1, device=self.where)\n"
        "  return x.cuda() + x.to('cuda') + ones + self.c",
        c=torch.ones(1),
        where=torch.device("cuda"),
    )
    with zipfile.ZipFile(save_script(tmp_path / "host.pt", module)) as host:
        members = {name: host.read(name) for name in host.namelist()}
    assert b"X\3\0\0\0cpu" in members["host/data.pkl"]
    members["host/data.pkl"] = members["host/data.pkl"].replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as moved:
        for name, content in members.items():
            moved.writestr(name, content)
    assert load(None, ONE_TO_ONE)({"x": number(2)})["y"] == 7


def test_an_endless_loop_can_be_stopped(load):
    model = load(scripted("def forward(self, x):\n  n = 0\n  while n >= 0:\n    n = 1 - n\n  return x + n"), ONE_TO_ONE)
    threading.Timer(0.05, (interrupt := Interrupt()).request).start()
    refusal(OdlaStatus.TIMEOUT, model, {"x": number(1)}, interrupt)


@pytest.mark.parametrize("writer", ["zip", "legacy", "pickle"])
def test_a_checkpoint_is_named_and_never_unpickled(load, tmp_path, writer):
    content = {"weight": torch.ones(1), "trap": Marks(tmp_path / "mark")}
    if writer == "pickle":
        (tmp_path / "model.pt").write_bytes(pickle.dumps(content))
    else:
        torch.save(content, tmp_path / "model.pt", _use_new_zipfile_serialization=writer == "zip")
    assert "checkpoint or state_dict" in refusal(OdlaStatus.INVALID_PARAM, load, None, ONE_TO_ONE)
    assert not (tmp_path / "mark").exists()


def test_an_op_that_torch_lacks_is_named(load, tmp_path):
    library = torch.library.Library("elsewhere", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "CPU")
    save_script(tmp_path / "model.pt", Function(torch.ops.elsewhere.twice), torch.ones(1))
    library._destroy()
    assert "elsewhere::twice" in refusal(OdlaStatus.UNSUPPORTED_OP, load, None, ONE_TO_ONE)
    assert "absent.so" in refusal(OdlaStatus.DL_ERROR, load, None, ONE_TO_ONE, op_libraries=("absent.so",))
