"""Whole Triton repositories, called by stock tritonclient."""

import json
import runpy
import shutil

import pytest
import tritonclient.grpc

from benchmarks.python_models import replies
from tests.project.test_examples import run
from tests.support.server import ROOT, Server

PHOTO = ROOT / "docs/detection.jpg"


def test_python_models_reply_as_they_do_on_triton():
    with Server("--model-repository", replies.REPOSITORY) as server:
        found = replies.collect({door: server.address(door) for door in ("http", "grpc")})
    assert found == json.loads(replies.TRITONS.read_text())


@pytest.mark.slow
def test_the_image_repository_names_a_photo_and_refuses_only_the_corrupt_ones(tmp_path, threads):
    folder = shutil.copytree(ROOT / "examples/image_repository", tmp_path / "models")
    run("examples/classify_images.py", "--fetch", folder)
    classify, whole = runpy.run_path(ROOT / "examples/classify_images.py")["classify"], PHOTO.read_bytes()
    files = [whole, whole[: len(whole) // 2], whole, b"", whole, b"no image"] * 8
    with (
        Server("--model-repository", folder) as server,
        tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client,
    ):
        name = run("examples/classify_images.py", PHOTO, "--address", server.address("grpc")).partition(": ")[2].strip()
        assert name in ("espresso", "cup")
        for file, call in [(file, threads.submit(classify, client, file)) for file in files]:
            if file is whole:
                assert call.result() == name
            else:
                assert call.exception().status() == "StatusCode.INVALID_ARGUMENT"
                assert "not a whole image" in call.exception().message()
        assert server.statistics("decode")["execution_count"] < len(files)
        body = {"inputs": [{"name": "file", "datatype": "BYTES", "shape": [1, 1], "data": ["no image"]}]}
        assert server.http("POST", "/v2/models/classify/infer", body).code == 400
