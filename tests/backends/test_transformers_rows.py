"""Tiny transformers models in each export format: their rows are proved independent, and a batch equals lone runs."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.export import Dim

from tensorpier_server.backends.onnx import loader as onnx_loader
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.backends import ONNX_RUNTIME
from tensorpier_server.spec.description import RowVerdict
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tests.support.torch_models import PLAIN_CPU, Loaded

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = LAYERS | {"vocab_size": 50, "max_position_embeddings": 96}
RELATIVE = TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}
IMAGES = LAYERS | {"image_size": 16, "patch_size": 4}
SPECIAL_TOKENS = {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "cls", "sep")}
CONFIGS = {
    "albert": TEXT | {"embedding_size": 8},
    "bert": TEXT,
    "deberta": RELATIVE,
    "deberta-v2": RELATIVE | {"position_buckets": 8, "share_att_key": True, "position_biased_input": False},
    "distilbert": {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32},
    "electra": TEXT | {"embedding_size": 8},
    "modernbert": TEXT | SPECIAL_TOKENS | {"num_hidden_layers": 2, "local_attention": 4, "classifier_pooling": "mean"},
    "mpnet": TEXT,
    "roberta": TEXT,
    "xlm-roberta": TEXT,
    "dinov2": IMAGES,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "vit": IMAGES,
}
IDS, PIXELS = ("input_ids",), ("pixel_values",)
MASKED = (*IDS, "attention_mask")
TYPED = (*MASKED, "token_type_ids")


class Case(NamedTuple):
    family: str
    attention: str
    inputs: tuple[str, ...]
    head: str  # "states", "mean" or "classes"
    dtype: torch.dtype = torch.float32
    size: int = 16  # of the example's sequences or images
    free_axes: tuple[int, ...] = (0, 1)
    opset: int = 20

    def __str__(self):
        return f"{self.family}-{self.attention}-{len(self.inputs)}-{self.head}-{self.size}-{self.opset}"


BERT = Case("bert", "sdpa", TYPED, "states")
CASES = [
    BERT,
    Case("bert", "eager", IDS, "classes"),
    Case("bert", "sdpa", MASKED, "mean", size=80, free_axes=(0,)),
    Case("albert", "sdpa", MASKED, "states"),
    Case("deberta", "eager", MASKED, "classes"),
    Case("deberta-v2", "eager", MASKED, "classes"),
    Case("distilbert", "sdpa", MASKED, "classes"),
    Case("electra", "eager", TYPED, "classes", torch.float16),
    Case("modernbert", "sdpa", MASKED, "classes"),
    Case("mpnet", "eager", MASKED, "mean"),
    Case("roberta", "sdpa", MASKED, "classes"),
    Case("xlm-roberta", "eager", TYPED, "mean"),
    Case("dinov2", "sdpa", PIXELS, "states", size=24, free_axes=(0, 2, 3)),
    Case("resnet", "eager", PIXELS, "classes", free_axes=(0,)),
    Case("vit", "eager", PIXELS, "classes", torch.float16, free_axes=(0,)),
]
EXPORTS = [(case, exporter) for case in CASES for exporter in ("pt2", "dynamo", "torchscript")]
# These have ONNX's own Attention, and ATen's core ops.
EXPORTS += [(Case("bert", "sdpa", MASKED, "mean", opset=23), "dynamo"), (BERT, "decomposed")]
QUICK = [(BERT, "pt2"), (BERT, "torchscript")]


class Wrapped(torch.nn.Module):
    def __init__(self, case):
        import transformers

        super().__init__()
        task = "ForImageClassification" if case.inputs == PIXELS else "ForSequenceClassification"
        config = transformers.AutoConfig.for_model(case.family, initializer_range=0.3, **CONFIGS[case.family])
        kind = getattr(transformers, "AutoModel" + task * (case.head == "classes"))
        self.net, self.case = kind.from_config(config, attn_implementation=case.attention).to(case.dtype), case

    def forward(self, *tensors):
        inputs = dict(zip(self.case.inputs, tensors, strict=True))
        outputs = self.net(**inputs)
        if self.case.head != "mean":
            return outputs.to_tuple()
        mask = inputs["attention_mask"].unsqueeze(-1).expand(outputs[0].shape).to(self.case.dtype)
        return torch.nn.functional.normalize((outputs[0] * mask).sum(1) / mask.sum(1).clamp(min=1e-9))


def make_inputs(case, rows, size):
    """Each row has a mask of its own."""
    if case.inputs == PIXELS:
        return {"pixel_values": torch.randn(rows, 3, size, size).to(case.dtype)}
    mask = torch.arange(size) < size - torch.arange(rows)[:, None]
    tensors = torch.randint(3, 50, (rows, size)), mask.long(), torch.randint(2, (rows, size))
    return dict(zip(case.inputs, tensors, strict=False))


class LoadedOnnx(Loaded):
    def __init__(self, path):
        file = ModelFile(ONNX_RUNTIME, path, path.stat().st_size)
        self.runner, self.description = onnx_loader.load(file, ModelOptions(), PLAIN_CPU)
        self.signature = self.description.signature


def export(case, exporter, folder):
    torch.manual_seed(0)
    module, example, names = Wrapped(case).eval(), tuple(make_inputs(case, 2, case.size).values()), list(case.inputs)
    shapes = ((dict.fromkeys(case.free_axes, Dim.DYNAMIC),) * len(names),)
    if exporter in ("pt2", "decomposed"):
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        torch.export.save(program if exporter == "pt2" else program.run_decompositions(), folder / "model.pt2")
        return Loaded(folder / "model.pt2")
    if exporter == "dynamo":
        options = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": {name: list(case.free_axes) for name in names}, "dynamo": False}
    torch.onnx.export(module, example, folder / "model.onnx", input_names=names, opset_version=case.opset, **options)
    return LoadedOnnx(folder / "model.onnx")


def is_batched(loaded, inputs):
    model = Model("m", "1", loaded.description, ModelConfig(), Counters(), 2**20)
    return model.job(list(inputs.items()), []).by_rows


@pytest.mark.parametrize(
    ("case", "exporter"),
    [pytest.param(*each, marks=[] if each in QUICK else pytest.mark.slow) for each in EXPORTS],
    ids=str,
)
def test_a_batch_gives_each_row_what_it_gives_alone(tmp_path, case, exporter):
    loaded = export(case, exporter, tmp_path)
    assert loaded.description.rows is RowVerdict.INDEPENDENT, loaded.description.rows_reason
    tensors = make_inputs(case, 3, case.size if case.free_axes == (0,) else 12).values()
    inputs = {name: tensor.numpy() for name, tensor in zip(loaded.signature.inputs, tensors, strict=True)}
    assert is_batched(loaded, inputs)

    alone = [loaded({name: array[row : row + 1] for name, array in inputs.items()}) for row in range(3)]
    tolerance = 1e-4 if case.dtype is torch.float32 else 1e-2
    for name, whole in loaded(inputs).items():
        np.testing.assert_allclose(np.concatenate([each[name] for each in alone]), whole, tolerance, tolerance)
        assert not np.allclose(whole[0], whole[1], tolerance, tolerance)


@pytest.mark.slow
def test_a_request_whose_lengths_differ_runs_alone_where_the_proof_took_them_to_be_equal(tmp_path):
    loaded = export(BERT, "dynamo", tmp_path)
    inputs = {name: tensor.numpy() for name, tensor in make_inputs(BERT, 2, 6).items()}
    assert is_batched(loaded, inputs)
    assert not is_batched(loaded, inputs | {"token_type_ids": np.zeros((2, 1), np.int64)})
