"""What the banner says about models that cannot be batched."""

import pytest

from tensorpier_server.api.banner import batching_notes
from tensorpier_server.backends.onnx import loader
from tensorpier_server.devices.discovery import host_device
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.backends import ONNX_RUNTIME
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.model_settings import ModelSettings
from tests.support import onnx_models

OPAQUE = onnx_models.branching(onnx_models.node("Neg", ["x"], ["branch"]))
DECLARED = ModelConfig(max_batch_size=64, dynamic_batching=True)


@pytest.fixture
def notes(tmp_path):
    def of(built, config=None, copies=1):
        onnx_models.save(built, path := tmp_path / "net.onnx")
        file = ModelFile(ONNX_RUNTIME, path, path.stat().st_size)
        _, description = loader.load(file, ModelOptions(), host_device(1, None))
        models = [Model(f"net{n}", "1", description, config or ModelConfig(), Counters(), 2**20) for n in range(copies)]
        return "\n".join(batching_notes(models))

    return of


@pytest.mark.parametrize(
    ("built", "config", "why", "cure"),
    [
        (OPAQUE, None, "'choose'", "`max_batch_size: 64 dynamic_batching { }`"),
        (onnx_models.softmax(0), None, "'normalise'", "no cure"),
        (onnx_models.softmax(0), DECLARED, "'normalise'", "no cure"),
        (onnx_models.identity(shape=[1, 3]), None, "input 'x' has shape [1, 3]", "export it with a free first axis"),
        (onnx_models.lookup(), ModelConfig(max_batch_size=0), "max_batch_size to 0", "raise that"),
    ],
    ids=["unproved", "mixes", "mixes though declared", "fixed", "turned off"],
)
def test_it_says_why_and_what_to_do(notes, built, config, why, cure):
    first, second = notes(built, config).splitlines()
    assert "net0 is not batched" in first
    assert why in first
    assert cure in second


def test_the_cures_cure(notes):
    assert "without pad_inputs, only requests of equal length share a batch: net0" in notes(onnx_models.scale(2))
    assert notes(onnx_models.scale(2), ModelConfig(settings=ModelSettings(pad_inputs="x"))) == ""
    assert notes(OPAQUE, DECLARED) == notes(onnx_models.identity(shape=["batch", 3])) == ""


def test_hundreds_of_models_take_a_few_lines(notes):
    text = notes(OPAQUE, copies=300)
    assert (len(text.splitlines()), len(text) < 1000, "and 287 more" in text) == (5, True, True)


def test_a_real_banner_has_them(server):
    assert "without pad_inputs" in (banner := server.log().partition(" is ready\n")[2].partition("Try it")[0])
    assert " is not batched: node " in banner
    assert "colours is not" not in banner
