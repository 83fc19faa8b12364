"""ResNet-50, BERT-base and MiniLM from transformers, behind plain tensors."""

import logging
import warnings

import numpy as np
import torch
import transformers
from torch.export import Dim

from benchmarks.load import Sample

_PRETRAINED = {"resnet": "microsoft/resnet-50", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}
_SIZES = {"minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}}
_TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
_TINY_ENCODER = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 96}
_IMAGES, _SENTENCES = 8, 128


class Classifier(torch.nn.Module):
    """Gives the logits of images."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return {"y": self.network(x.to(self.network.dtype)).logits.float()}


class Embedder(torch.nn.Module):
    """Gives the mean state of each sentence's tokens, so padding changes nothing."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, mask):
        states = self.network(input_ids=x, attention_mask=mask).last_hidden_state.float()
        return {"y": (states * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)}


def write(export):
    """Writes the file, and returns samples from the module in FP32."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    module = _module(export).eval()
    requests = list(_sentences(export.tokens) if export.is_text else _images())
    with torch.no_grad():
        samples = [Sample(each, module(*map(torch.from_numpy, each.values()))["y"].numpy()) for each in requests]

    # An example of one row would fix the batch at 1, and a mask of ones would be left out.
    example = tuple(torch.from_numpy(np.concatenate([array, array])) for array in requests[0].values())
    free = {0: Dim("batch", max=4096)}
    if export.is_text:
        example[1][0, -1], free[1] = 0, Dim("length", max=512)
    module, shapes = module.half() if export.half else module, (free,) * len(example)
    with warnings.catch_warnings(action="ignore"):
        if export.suffix == ".pt2":
            torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), export.path)
        else:
            options = {"output_names": ["y"], "external_data": False, "verbose": False}
            torch.onnx.export(module, example, export.path, dynamic_shapes=shapes, **options)
    return samples


def _module(export):
    if export.is_text:
        wrapper, network, config = Embedder, transformers.BertModel, transformers.BertConfig
        options, tiny = {"add_pooling_layer": False}, _TINY_ENCODER
    else:
        wrapper, network, config = Classifier, transformers.ResNetForImageClassification, transformers.ResNetConfig
        options, tiny = {}, _TINY_RESNET
    if export.weights == "pretrained":
        return wrapper(network.from_pretrained(_PRETRAINED[export.architecture], **options))
    sizes = tiny if export.weights == "tiny" else _SIZES.get(export.architecture, {})
    return wrapper(network(config(num_labels=1000, **sizes), **options))


def _images():
    """Noise over blocks of colour. Noise alone gives every image much the same logits, which would hide a mix-up."""
    rng = np.random.default_rng(0)
    for _ in range(_IMAGES):
        blocks = rng.normal(rng.normal(size=(1, 3, 1, 1)), size=(1, 3, 4, 4)).repeat(56, 2).repeat(56, 3)
        yield {"x": rng.normal(0.7 * blocks, 0.2).astype(np.float32)}


def _sentences(tokens):
    rng = np.random.default_rng(0)
    for _ in range(_SENTENCES):
        ids = rng.integers(1000, 20_000, (1, tokens or int(np.clip(rng.lognormal(3.9, 0.7), 8, 256))))
        yield {"x": ids, "mask": np.ones_like(ids)}
