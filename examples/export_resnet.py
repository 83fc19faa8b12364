"""Export a pretrained ResNet with torch.export, for any number of images.

pip install 'tensorpier[torch]' safetensors
python examples/export_resnet.py resnet.pt2
tensorpier-server --model resnet=resnet.pt2
python examples/export_resnet.py --compare grpc://localhost:8001
"""

import argparse

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

import tensorpier

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class Block(nn.Module):
    """Its members have the names that timm's weights use."""

    def __init__(self, channels, width, stride, bottleneck):
        super().__init__()
        if bottleneck:
            shapes = [(channels, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        else:
            shapes = [(channels, width, 3, stride), (width, width, 3, 1)]
        self.depth, self.channels = len(shapes), shapes[-1][1]
        for number, (before, after, kernel, step) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(before, after, kernel, step, kernel // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(after))
        self.downsample = nn.Sequential()
        if stride > 1 or channels != self.channels:
            self.downsample.append(nn.Conv2d(channels, self.channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.channels))

    def forward(self, x):
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number == self.depth:
                y += self.downsample(x)
            y.relu_()
        return y


class ResNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        channels = 64
        for stage, count in enumerate(BLOCKS[depth]):
            layer = nn.Sequential()
            for position in range(count):
                layer.append(Block(channels, 64 << stage, 2 if stage and not position else 1, depth >= 50))
                channels = layer[-1].channels
            self.add_module(f"layer{stage + 1}", layer)
        self.fc = nn.Linear(channels, 1000)

    def features(self, images):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))

    def forward(self, images):
        return {"logits": self.fc(self.features(images).mean((2, 3)))}


def pretrained(depth):
    model = ResNet(depth)
    model.load_state_dict(load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return model.eval()


def export(model, path):
    # An example of one image would fix the batch at 1.
    program = torch.export.export(model, (torch.zeros(2, 3, 224, 224),), dynamic_shapes=({0: Dim("batch")},))
    torch.export.save(program, path)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("path", nargs="?", default="resnet.pt2")
    parser.add_argument("--depth", type=int, choices=BLOCKS, default=18)
    parser.add_argument("--compare", metavar="URL", help="call the model 'resnet' there, instead of exporting it")
    arguments = parser.parse_args()

    model = pretrained(arguments.depth)
    if not arguments.compare:
        export(model, arguments.path)
        return
    images = torch.randn(3, 3, 224, 224)
    with tensorpier.Client(arguments.compare) as pier, torch.inference_mode():
        served, local = pier.infer("resnet", {"images": images})["logits"], model(images)["logits"].numpy()
    print(f"the served logits differ from this process's by at most {abs(served - local).max():.1e}")


if __name__ == "__main__":
    main()
