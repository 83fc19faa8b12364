"""Export the object detector facebook/detr-resnet-50 to ONNX, for any number of images of any size.

pip install 'tensorpier[torch]' safetensors
python examples/export_detr.py detr.onnx
tensorpier-server --model detr=detr.onnx

The input `pixels` is FP32 [images, 3, height, width]: RGB from 0 to 255, which the model normalises itself.
The outputs are DETR's own, for each of 100 guesses. `logits` has 91 classes of COCO and then "no object".
`pred_boxes` has the centre's x and y, the width and the height, as fractions of the image.
"""

import argparse
import math

import torch
from export_resnet import ResNet
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

WIDTH, HIDDEN, HEADS, LAYERS, GUESSES, CLASSES = 256, 2048, 8, 6, 100, 91
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Members have the names that the published weights use, but for these prefixes.
PREFIXES = {
    "model.backbone.conv_encoder.model.": "backbone.",
    "model.encoder.layers.": "encoder.",
    "model.decoder.layers.": "decoder.",
    "model.decoder.": "",
    "model.": "",
    "bbox_predictor.layers.": "bbox_predictor.",
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, queries, keys, values):
        q, k, v = (
            projected.reshape(projected.shape[0], -1, HEADS, WIDTH // HEADS).transpose(1, 2)
            for projected in (self.q_proj(queries), self.k_proj(keys), self.v_proj(values))
        )
        shares = (q * (WIDTH // HEADS) ** -0.5 @ k.transpose(2, 3)).softmax(-1)
        return self.out_proj((shares @ v).transpose(1, 2).reshape(queries.shape[0], -1, WIDTH))


class Layer(nn.Module):
    """Of the encoder or, if it also attends to the image, of the decoder. Positions go into queries and keys only."""

    def __init__(self, decoding):
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        if decoding:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, positions, image=None, image_positions=None):
        placed = x + positions
        x = self.self_attn_layer_norm(x + self.self_attn(placed, placed, x))
        if image is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + positions, image + image_positions, image))
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))


def sine_positions(plane):
    """[cells, WIDTH] for a plane [rows, columns]: waves of each cell's row, then of its column."""
    periods = 10000 ** (torch.arange(0, WIDTH // 2, 2) / (WIDTH // 2))
    waves = []
    for axis in (0, 1):
        counts = torch.ones_like(plane).cumsum(axis).reshape(-1, 1)
        angles = 2 * math.pi * counts / counts.max() / periods
        waves.append(torch.stack([angles.sin(), angles.cos()], 2).reshape(-1, WIDTH // 2))
    return torch.cat(waves, 1)


class Detr(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = ResNet(50)
        del self.backbone.fc
        self.input_projection = nn.Conv2d(2048, WIDTH, 1)
        self.encoder = nn.ModuleList(Layer(decoding=False) for _ in range(LAYERS))
        self.decoder = nn.ModuleList(Layer(decoding=True) for _ in range(LAYERS))
        self.query_position_embeddings, self.layernorm = nn.Embedding(GUESSES, WIDTH), nn.LayerNorm(WIDTH)
        self.class_labels_classifier = nn.Linear(WIDTH, CLASSES + 1)
        self.bbox_predictor = nn.ModuleList(nn.Linear(WIDTH, after) for after in (WIDTH, WIDTH, 4))
        self.mean, self.deviation = (255 * torch.tensor(each).reshape(3, 1, 1) for each in (MEAN, DEVIATION))

    def forward(self, pixels):
        features = self.input_projection(self.backbone.features((pixels - self.mean) / self.deviation))
        image, image_positions = features.flatten(2).transpose(1, 2), sine_positions(features[0, 0])
        for layer in self.encoder:
            image = layer(image, image_positions)
        positions = self.query_position_embeddings.weight
        x = image.new_zeros(image.shape[0], GUESSES, WIDTH)
        for layer in self.decoder:
            x = layer(x, positions, image, image_positions)
        x = self.layernorm(x).reshape(-1, GUESSES, WIDTH)  # so that the file declares how many guesses there are
        first, second, last = self.bbox_predictor
        return self.class_labels_classifier(x), last(second(first(x).relu()).relu()).sigmoid()


def pretrained():
    weights = {}
    for name, tensor in load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors")).items():
        prefix = next(filter(name.startswith, PREFIXES), "")
        weights[PREFIXES.get(prefix, "") + name.removeprefix(prefix)] = tensor
    model = Detr()
    model.load_state_dict(weights)
    return model.eval()


def export(model, path):
    # The tracing exporter needs no package but onnx.
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, 64, 96),),
        path,
        input_names=["pixels"],
        output_names=["logits", "pred_boxes"],
        dynamic_axes={
            "pixels": {0: "images", 2: "height", 3: "width"},
            "logits": {0: "images"},
            "pred_boxes": {0: "images"},
        },
        dynamo=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("path", nargs="?", default="detr.onnx")
    path = parser.parse_args().path
    export(pretrained(), path)
