"""The example that goes from an image to boxes, and the export of its detector."""

import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.support import onnx_models
from tests.support.onnx_models import FLOAT, node, value
from tests.support.server import ROOT, Server

SIDE = 100
# Left, top, right and bottom, in an image of 400 by 200.
RED, BLUE = [40, 20, 160, 180], [240, 100, 380, 140]


def patch_detector():
    """With DETR's interface. Guesses 7, 8 and 9 are boxes around the red, green and blue pixels, of classes 1 to 3.

    Guesses 97 to 99 repeat them with a lower score, for NMS to drop. All others are sure that there is no object.
    """
    nodes = [node("Greater", ["pixels", "half"], ["bright"]), node("Cast", ["bright"], ["lit"], to=FLOAT)]
    for axis, across in (("x", "rows"), ("y", "columns")):
        nodes += [
            node("ReduceMax", ["lit", across], [f"covered_{axis}"], keepdims=0),
            node("MatMul", [f"covered_{axis}", "steps"], [f"size_{axis}"]),
            node("MatMul", [f"covered_{axis}", "moments"], [f"moment_{axis}"]),
            node("Max", [f"size_{axis}", "tiny"], [f"divisor_{axis}"]),
            node("Div", [f"moment_{axis}", f"divisor_{axis}"], [f"centre_{axis}"]),
        ]
    nodes += [
        node("Concat", ["centre_x", "centre_y", "size_x", "size_y"], ["boxes"], axis=2),
        node("MatMul", ["owners", "boxes"], ["pred_boxes"]),
        node("Sign", ["size_x"], ["present"]),
        node("MatMul", ["owners", "present"], ["seen"]),
        node("Mul", ["seen", "evidence"], ["raised"]),
        node("Add", ["raised", "doubt"], ["logits"]),
    ]
    owners, evidence, doubt = np.zeros((100, 3), "f"), np.zeros((100, 92), "f"), np.zeros(92, "f")
    doubt[-1] = 20
    for first, logit in ((7, 28), (97, 24)):
        for colour in range(3):
            owners[first + colour, colour], evidence[first + colour, colour + 1] = 1, logit - colour / 2
    steps = np.full((SIDE, 1), 1 / SIDE, "f")
    return onnx_models.model(
        nodes,
        [value("pixels", FLOAT, ["images", 3, SIDE, SIDE])],
        [value("logits", FLOAT, ["images", 100, 92]), value("pred_boxes", FLOAT, ["images", 100, 4])],
        **{"owners": owners, "evidence": evidence, "doubt": doubt, "half": np.float32(127), "tiny": np.float32(1e-9)},
        **{"rows": [2], "columns": [3], "steps": steps, "moments": steps * (steps.cumsum(0) - steps / 2)},
    )


def patches():
    pixels = np.zeros((200, 400, 3), np.uint8)
    for channel, (left, top, right, bottom) in ((0, RED), (2, BLUE)):
        pixels[top:bottom, left:right, channel] = 255
    return pixels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detection")
    onnx_models.save(patch_detector(), folder / "models/detr.onnx")
    (folder / "labels.txt").write_text("none\nred\ngreen\nblue\n")
    return folder


@pytest.fixture(scope="module")
def detecting(folder):
    with Server("--models", folder / "models") as running:
        yield running


def detect(folder, url, picture, *options):
    picture.save(folder / "given.png")
    command = [sys.executable, ROOT / "examples/detect_objects.py", "given.png", "-o", "drawn.png", "--url", url]
    command += [f"--side={SIDE}", "--labels=labels.txt", "--repeats=1", *options]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_boxes_land_on_the_objects_and_only_they_come_back(detecting, folder):
    printed = detect(folder, detecting.url("grpc"), Image.fromarray(patches()), "--save=models/detect.computation")
    assert printed.splitlines()[:3] == [f"red 1.00 at {RED}", f"blue 1.00 at {BLUE}", "2 found, and drawn in drawn.png"]

    changed = (np.asarray(Image.open(folder / "drawn.png")) != patches()).any(2)
    for left, top, right, bottom in (RED, BLUE):
        assert changed[top:bottom, [left, right]].all()
        assert changed[[top, bottom], left:right].all()
        assert not changed[(top + bottom) // 2, (left + right) // 2]

    rows = re.findall(r"^(one \D+?) +(\d+) +(\d+) +(\d+) ", printed.replace(",", ""), re.MULTILINE)
    costs = {way: tuple(map(int, counts)) for way, *counts in rows}
    image, resized, answer = patches().nbytes, 4 * 3 * SIDE**2, 2 * (4 + 1 + 1) * 4
    assert costs["one computation"] == (1, image, answer)
    assert costs["one by one kept"] == (17, image + 4 + 4 + 64, answer)
    calls, sent, received = costs["one by one"]
    assert (calls, sent > image + resized, received > resized) == (14, True, True)

    with detecting.client("http") as pier:
        pier.load("detect")
        served = pier.infer("detect", {"image": patches()[None]})
    assert served["classes"].tolist() == [1, 3]
    np.testing.assert_allclose(served["boxes"] * [400, 200, 400, 200], [RED, BLUE], atol=0.01)


def test_a_grey_image_of_another_size_with_nothing_in_it(detecting, folder):
    printed = detect(folder, detecting.url("http"), Image.new("L", (33, 57), 40))
    assert printed.startswith("0 found")
    assert Image.open(folder / "drawn.png").size == (33, 57)


@pytest.mark.slow
def test_the_exported_detr_gives_what_transformers_gives(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/export_detr.py", tmp_path / "detr.onnx"], check=True)
    session = onnxruntime.InferenceSession(tmp_path / "detr.onnx")
    pixels = np.float32([patches(), patches()[::-1, ::-1]]).transpose(0, 3, 1, 2)
    logits, boxes = session.run(["logits", "pred_boxes"], {"pixels": pixels})
    # From DetrForObjectDetection in transformers 5.27.1, for each image's last guess.
    np.testing.assert_allclose(logits[:, -1, [1, 91]], [[-2.4542, 9.4194], [-4.0391, 8.9091]], atol=5e-3)
    np.testing.assert_allclose(
        boxes[:, -1], [[0.7034, 0.2854, 0.5848, 0.5635], [0.7167, 0.0555, 0.4518, 0.1111]], atol=1e-3
    )
