"""Small real torch.export programs, each built to show one behaviour."""

import numpy as np
import torch
from torch import nn
from torch.export import Dim

from tensorpier_server.backends import background
from tensorpier_server.backends.torch.loader import load
from tensorpier_server.spec.backends import PYTORCH
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Scope

PLAIN_CPU = Device("cpu", "cpu", 1, 2**32, 2**26)
TORCH_CPU = PLAIN_CPU._replace(name="torch-cpu", torch_device="cpu")
ROWS = {0: Dim("batch")}
TABLE = torch.arange(40.0).reshape(10, 4)


class Function(nn.Module):
    """Its input is `x`. The function gets that, and then the members by name."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.names = function, list(members)
        for name, member in members.items():
            (self.register_buffer if isinstance(member, torch.Tensor) else self.add_module)(name, member)

    def forward(self, x):
        return self.function(x, **{name: getattr(self, name) for name in self.names})


def save(path, module, *example, shapes=(ROWS,), decompose=False, **keywords):
    program = torch.export.export(module, example, keywords, dynamic_shapes=shapes)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


def save_script(path, module, *example):
    """Traced if there is an example, and otherwise scripted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (torch.jit.trace(module, example, check_trace=False) if example else torch.jit.script(module)).save(str(path))
    return path


def tensors(role, *names, kind="FP32", dims="-1", more=""):
    """A config's entries for these inputs or outputs."""
    return "".join(f'{role} {{ name: "{name}" data_type: TYPE_{kind} dims: [ {dims} ] {more} }} ' for name in names)


class Loaded:
    """A program in this process, as a worker holds it."""

    def __init__(self, path, device=PLAIN_CPU, **options):
        self.runner, self.description = load(ModelFile(PYTORCH, path, 0), ModelOptions(**options), device)
        self.signature = self.description.signature
        background.wait()

    @property
    def forms(self):
        return self.runner.fast_paths.forms

    def __call__(self, inputs, interrupt=None):
        scope = Scope(interrupt or Interrupt(), np.empty, PrepackCache())
        outputs = self.runner.run(inputs, tuple(self.signature.outputs), None, scope)
        scope.verify()
        return outputs


def mlp():
    torch.manual_seed(0)
    return Function(lambda x, layers: layers(x), layers=nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3)))


class Encoder(nn.Module):
    """A text encoder of one attention layer, which padding does not disturb."""

    WORDS = 50

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.norm = nn.Embedding(self.WORDS, 16), nn.LayerNorm(16)
        self.query, self.out = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, ids, mask):
        x = self.words(ids)
        bias = (1.0 - mask[:, None, :].float()) * torch.finfo(torch.float32).min
        states = self.norm(x + self.out(nn.functional.scaled_dot_product_attention(self.query(x), x, x, bias)))
        return {"states": states, "mean": (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}

    def saved(self, path):
        return save(path, self, *texts(2, 6).values(), shapes=({**ROWS, 1: Dim("length", max=40)},) * 2)


def texts(rows, length, seed=0):
    """Inputs of an `Encoder`. The first text is shorter than the others."""
    ids = torch.randint(Encoder.WORDS, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, 1 + length // 2 :] = 0
    return {"ids": ids, "mask": mask}


def _checked(x):
    torch._assert_async((x >= 0).all(), "device-side assert triggered")
    return x + 1


def _spin(x):
    return torch.while_loop(lambda count: count < x, lambda count: (count + 1,), (torch.zeros_like(x),))[0]


def _products(x):
    square = x[:, None] * x[None, :]
    for _ in range(4):
        square = (square @ square).tanh()
    return square.sum()


def _counting(x, calls):
    return x.mul_(2) + calls.add_(1)


def write_collection(folder):
    rows, count = torch.ones(2, 4), torch.tensor(3)
    save(folder / "mlp.pt2", mlp(), rows, shapes=({0: Dim("batch", max=6)},))
    save(folder / "lookup/3/model.pt2", Function(lambda x, table: table[x], table=TABLE), torch.tensor([0, 1]))
    save(folder / "checked.pt2", Function(_checked), rows)
    save(folder / "counting.pt2", Function(_counting, calls=torch.zeros(1)), rows)
    save(folder / "products.pt2", Function(_products), torch.ones(8))
    save(folder / "spin.pt2", Function(_spin), count, shapes=None)
    save(folder / "fill.pt2", Function(lambda x: x.new_ones(x.item()).sum()), count, shapes=None)
