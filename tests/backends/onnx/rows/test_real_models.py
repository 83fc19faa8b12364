import io
from pathlib import Path

import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from torch import nn
from torch.nn import functional

from tensorpier_server.backends.onnx.rows import RowProof, RowVerdict, output_sizes, prove_rows
from tensorpier_server.spec.onnx_outline import read_outline
from tests.backends.onnx.rows.running import assert_batched_equals_alone, batch_of, load, make_requests


def minilm(file):
    return read_outline(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")))


def test_minilm_is_independent():
    assert prove_rows(minilm("model.onnx")) == RowProof(RowVerdict.INDEPENDENT, "")


def test_the_length_is_followed_to_minilms_output():
    padded = ["input_ids", "attention_mask", "token_type_ids"]
    _, length, width = output_sizes(minilm("model.onnx"), (), padded)["last_hidden_state"]
    assert (length.equals, width.depends_on) == ({(name, 1) for name in padded}, set())


def test_dynamically_quantized_minilm_is_mixed():
    proof = prove_rows(minilm("model_quantized.onnx"))
    assert proof.verdict is RowVerdict.MIXED
    assert "DynamicQuantizeLinear" in proof.reason


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_minilm_is_independent_after_onnx_runtimes_optimizer(attention):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = optimize_model(path, "bert", optimization_options=options, opt_level=0).model
    fused = {node.op_type for node in model.graph.node if node.domain == "com.microsoft"}
    assert fused == {attention, "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}

    assert prove_rows(model) == RowProof(RowVerdict.INDEPENDENT, "")
    session, requests = load(model), make_requests(model, [2, 1, 3], [8])
    assert_batched_equals_alone(session, requests, session.run(None, batch_of(requests)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4, 8)
        self.summary = nn.Parameter(torch.randn(1, 1, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids):
        states = torch.cat([self.summary.expand(ids.shape[0], -1, -1), self.words(ids)], dim=1)
        padding = functional.pad(ids, (1, 0), value=1) == 0
        return functional.normalize(self.layer(states, src_key_padding_mask=padding)[:, 0])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.project = nn.Embedding(4, 8), nn.Embedding(16, 8), nn.Linear(8, 24)

    def forward(self, ids, mask):
        rows, length = ids.shape
        states = self.words(ids.view(-1, length)) + self.places(torch.arange(length))
        projected = self.project(states.view(-1, 8)).view(rows, length, 24)
        query, key, value = (part.view(rows, length, 2, 4).transpose(1, 2) for part in projected.split(8, dim=2))
        allowed = torch.ones(length, length).tril() * mask[:, None, None, :].expand(rows, 1, length, length)
        scores = (query @ key.transpose(-1, -2)).masked_fill(allowed == 0, -1e4)
        return (scores.softmax(-1) @ value).transpose(1, 2).reshape(rows, length, -1)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2))
        self.up = nn.Sequential(nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 4, 2, stride=2), nn.PixelShuffle(2))

    def forward(self, image):
        masks = functional.interpolate(self.up(self.down(image)), size=image.shape[2:], mode="bilinear")
        return torch.cat([masks, image], dim=1).argmax(1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.AvgPool2d(2), nn.Dropout())
        self.head = nn.Linear(16, 5)

    def forward(self, image):
        features = self.features(image)
        return self.head(features.view(features.size(0), 16)).log_softmax(1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(4, 3, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, sequence):
        return self.layers(sequence)[0]


IDS = torch.ones(2, 6, dtype=torch.int64)
EXPORTS = {
    Encoder: ([IDS], [0]),
    Decoder: ([IDS, IDS.clone()], [0, 1]),
    Segmenter: ([torch.ones(2, 3, 6, 6)], [0, 2, 3]),
    Classifier: ([torch.ones(2, 3, 9, 9)], [0]),
    Tagger: ([torch.ones(2, 6, 4)], [0, 1]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize("module", EXPORTS)
def test_torch_exports_are_independent(module, opset):
    torch.manual_seed(0)
    examples, free_axes = EXPORTS[module]
    names = [f"input{index}" for index in range(len(examples))]
    file = io.BytesIO()
    axes = dict.fromkeys(names, free_axes)
    torch.onnx.export(
        module().eval(), tuple(examples), file, input_names=names, dynamic_axes=axes, opset_version=opset, dynamo=False
    )
    model = onnx.load_from_string(file.getvalue())

    assert prove_rows(model) == RowProof(RowVerdict.INDEPENDENT, "")
    session, requests = load(model), make_requests(model, [2, 1, 3], [8])
    assert_batched_equals_alone(session, requests, session.run(None, batch_of(requests)))
