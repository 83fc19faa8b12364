"""Find the objects in a photograph in one call: resize, a detector, top-k and NMS all run on the server.

pip install pillow
python examples/export_detr.py detr.onnx
tensorpier-server --model detr=detr.onnx
python examples/detect_objects.py photo.jpg -o found.jpg

It also calls the same steps one by one, and compares their answers, bytes and time.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont, ImageOps

import tensorpier

GUESSES, CLASSES, CANDIDATES = 100, 91, 50
# From (centre x, centre y, width, height) to (left, top, right, bottom).
TO_CORNERS = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
COLOURS = ["#ffd23f", "#4cc9f0", "#ff8fab", "#80ed99", "#ffa552", "#c8b6ff"]


def steps(pier, image, side, threshold):
    """From [1, height, width, 3] to boxes, as fractions of the image. `pier` is a client, or a computation's graph."""

    def op(name, *inputs, **params):
        results = pier.run_op(name, inputs, params)
        return results[0] if len(results) == 1 else results

    pixels = op("resize_interpolation", image, oh=side, ow=side, ifmt="nhwc", interpolation_method="torch_bilinear")
    found = pier.infer("detr", {"pixels": pixels})

    # One flat list of each guess's score for each class, without the last class, which is "no object".
    shares = op("softmax", found["logits"])
    shares = op("rearrange", shares, shape=[GUESSES, CLASSES], src_strides=[CLASSES + 1, 1], dst_strides=[CLASSES, 1])
    scores, places = op("topk", shares, k=CANDIDATES)
    guesses, classes = (op("binary", places, np.int32(CLASSES), op=part) for part in ("div", "mod"))

    centred = op("gather", op("rearrange", found["pred_boxes"], shape=[GUESSES, 4]), guesses)
    boxes = op("gemm", centred, TO_CORNERS)
    kept = op("non_max_suppression", boxes, scores, iou_threshold=0.7, score_threshold=threshold)
    candidates = {"boxes": boxes, "scores": scores, "classes": classes}
    return {name: op("gather", values, kept) for name, values in candidates.items()}


class Meter:
    """Stands in for a client, and counts calls and the bytes of the arrays that go each way."""

    def __init__(self, pier, keep=False):
        self.pier, self.keep, self.counts = pier, keep, Counter()

    def run_op(self, op, inputs, params):
        outputs = self.pier.run_op(op, inputs, params, keep=self.keep)
        self.count(inputs, outputs)
        return outputs

    def infer(self, model, inputs):
        return self.by_name(inputs, self.pier.infer(model, inputs, keep=self.keep))

    def fetch(self, handles):
        return {name: self.by_name({}, {name: handle.numpy()})[name] for name, handle in handles.items()}

    def by_name(self, inputs, outputs):
        self.count(inputs.values(), outputs.values())
        return outputs

    def count(self, sent, received):
        self.counts["calls"] += 1
        for way, tensors in (("sent", sent), ("received", received)):
            self.counts[way] += sum(each.nbytes for each in tensors if not isinstance(each, tensorpier.ResidentTensor))


def compare(pier, detector, image, settings, repeats):
    """Checks that every way gives the same answer, and prints what each costs."""
    whole, plain, keeping = Meter(pier), Meter(pier), Meter(pier, keep=True)
    ways = {
        "one computation": (whole, lambda: whole.by_name({"image": image}, detector.run({"image": image}))),
        "one by one": (plain, lambda: steps(plain, image, *settings)),
        "one by one, kept": (keeping, lambda: keeping.fetch(steps(keeping, image, *settings))),
    }
    answer, *others = (call() for _, call in ways.values())  # untimed, as it loads the model and the kernels
    for other in others:
        for name, values in answer.items():
            np.testing.assert_allclose(other[name], values, atol=1e-5, strict=True, err_msg=f"the {name} differ")

    seconds = {name: [] for name in ways}
    for _ in range(repeats):  # in turns, so that a busy spell slows every way alike
        for name, (meter, call) in ways.items():
            meter.counts.clear()
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    print(f"\n{'':16}  calls  bytes sent  bytes received  median ms")
    for name, (meter, _) in ways.items():
        costs = "{calls:5}  {sent:10,}  {received:14,}".format_map(meter.counts)
        print(f"{name:16}  {costs}  {1000 * statistics.median(seconds[name]):9.1f}")
    print("The answers agree. Bytes are those of tensors, without names, params, handles, headers and framing.")
    print("Not counted: creating the computation, which is done once, and the calls that free kept tensors.")


def draw(picture, boxes, captions, classes):
    pen, stroke = ImageDraw.Draw(picture), max(2, max(picture.size) // 200)
    font, colours = ImageFont.load_default(4 * stroke + 6), [COLOURS[each % len(COLOURS)] for each in classes]
    for box, colour in zip(boxes, colours, strict=True):
        pen.rectangle(box, outline=colour, width=stroke)
    for box, colour, caption in reversed(list(zip(boxes, colours, captions, strict=True))):  # the best on top
        *_, width, height = pen.textbbox((2 * stroke, 2 * stroke), caption, font)
        left, top = min(box[0], picture.width - width), max(box[1] - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + stroke, top), caption, "black", font)


def class_names(path):
    if path:
        return dict(enumerate(path.read_text().splitlines()))
    config = json.loads(Path(hf_hub_download("facebook/detr-resnet-50", "config.json")).read_text())
    return {int(number): name for number, name in config["id2label"].items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("image", type=Path)
    parser.add_argument("--output", "-o", type=Path, default="found.jpg", help="the picture with the boxes drawn")
    parser.add_argument("--url", default="grpc://localhost:8001")
    parser.add_argument("--side", type=int, default=800, help="the detector sees a square of this size")
    parser.add_argument("--threshold", type=float, default=0.9, help="the score that a box must exceed")
    parser.add_argument("--labels", type=Path, help="a class's name on each line; by default DETR's")
    parser.add_argument("--repeats", type=int, default=5, help="how often to time each way; 0 for no comparison")
    parser.add_argument("--save", type=Path, help="such as models/detect.computation, to serve it as a model")
    arguments = parser.parse_args()

    names, settings = class_names(arguments.labels), (arguments.side, arguments.threshold)
    picture = ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB")
    image = np.asarray(picture)[None]

    def build(graph):
        return steps(graph, graph.argument("image", np.uint8, (1, None, None, 3)), *settings)

    # Without shared memory, tensors cross a socket as they would from another machine.
    with tensorpier.Client(arguments.url, shared_memory=False) as pier, pier.computation(build) as detector:
        found = detector.run({"image": image})
        boxes = (found["boxes"].clip(0, 1) * (2 * picture.size)).round().astype(int).tolist()
        classes = found["classes"].tolist()
        captions = [
            f"{names.get(each, each)} {score:.2f}" for each, score in zip(classes, found["scores"], strict=True)
        ]
        for caption, box in zip(captions, boxes, strict=True):
            print(f"{caption} at {box}")
        draw(picture, boxes, captions, classes)
        picture.save(arguments.output)
        print(f"{len(boxes)} found, and drawn in {arguments.output}")

        if arguments.save:
            detector.save(arguments.save)
        if arguments.repeats > 0:
            compare(pier, detector, image, settings, arguments.repeats)


if __name__ == "__main__":
    main()
