"""Per-model settings, from the config file and from a config.pbtxt to the options that a backend gets."""

import random

import numpy as np
import pytest

from tensorpier import OdlaError
from tensorpier_server.devices.model_cache import model_cache
from tensorpier_server.registry import upload_files
from tensorpier_server.registry.config_syntax import parse_json
from tensorpier_server.registry.sources import Sources
from tensorpier_server.settings import load_settings
from tensorpier_server.spec.load_specs import ModelOptions
from tests.support import onnx_models
from tests.support.server import Server

CHOICES = {
    "precision": ["fp16", "bf16"],
    "compile": [True, False],
    "cuda_graphs": [True, False],
    "max_batch_size": [0, 3, 500],
    "batch_across_tenants": [True, False],
    "pad_inputs": ["", "x", "x=1"],
    "trim_outputs": ["", "y"],
}


def as_parameters(settings):
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{each}" }} }}\n' for key, each in settings.items()
    )


def as_toml(settings):
    return "".join(f"{key} = {repr(each).lower()}\n" for key, each in settings.items())


@pytest.fixture
def options(tmp_path):
    onnx_models.save(onnx_models.scale(2), tmp_path / "models/net/1/model.onnx")

    def read(toml="", pbtxt="", override=None, **flags):
        (tmp_path / "server.toml").write_text(f'models = "models"\n{toml}')
        (tmp_path / "models/net/config.pbtxt").write_text(pbtxt)
        settings = load_settings({"config": str(tmp_path / "server.toml"), **flags})
        return Sources(settings.models, settings.model).locate("net", False, override).config.options

    return read


def test_the_table_beats_the_parameters_key_by_key(options):
    draws = random.Random(0)
    for _ in range(60):
        table, parameters = (
            {key: draws.choice(values) for key, values in CHOICES.items() if draws.random() < 0.5} for _ in range(2)
        )
        assert options(f"[model.net]\n{as_toml(table)}", as_parameters(parameters)) == ModelOptions(
            **parameters | table
        )


def test_tables_as_people_write_them(options):
    table = '[model.net]\nPrecision = " FP16"\ncuda-graphs = "Off"\npad_inputs = {x = 1}\ntrim_outputs = ["y", "z"]'
    assert options(table) == ModelOptions(False, "fp16", pad_inputs="x=1", trim_outputs="y,z")


def test_the_table_outlasts_a_flag_for_the_source_and_the_config_of_a_load(options, tmp_path):
    table = '[model.net]\nsource = "absent"\ncompile = true'
    override = parse_json('{"parameters": {"compile": {"string_value": "0"}, "precision": {"string_value": "bf16"}}}')
    found = options(table, override=override, model=[f"net={tmp_path}/models/net"])
    assert found == ModelOptions(precision="bf16", compile=True)


def test_a_batch_size_in_the_table_declares_nothing(options):
    assert options("[model.net]\nmax_batch_size = 8", "dynamic_batching {}") == ModelOptions(max_batch_size=8)


def test_a_table_for_no_model_is_refused(options):
    with pytest.raises(OdlaError, match=r"model\.nett has no source, and .*models has no model of that name"):
        options("[model.nett]\ncompile = true")


@pytest.mark.parametrize(("key", "value"), [("precision", "int8"), ("compile", "2"), ("max_batch_size", "1.5")])
def test_a_bad_parameter_is_refused_by_name(options, key, value):
    with pytest.raises(OdlaError, match=f"the parameter {key} of config.pbtxt"):
        options(pbtxt=as_parameters({key: value}))


@pytest.mark.parametrize("size", ["max_batch_size: 1000000", as_parameters({"max_batch_size": 1000000})])
def test_an_upload_asks_for_no_work_outside_the_fair_queue(tmp_path, size):
    (tmp_path / "config.pbtxt").write_text(as_parameters({"COMPILE": "on", "precision": "bf16"}) + size)
    config = upload_files.read_config(tmp_path, None)
    assert (config.options, config.ignored) == (ModelOptions(precision="bf16"), ["parameters.compile"])


def test_a_read_only_cache_is_still_read_and_takes_new_models(tmp_path, monkeypatch):
    with model_cache(tmp_path) as folder:
        (folder / "v1").mkdir()
        (folder / "v1/old").write_text("compiled")
    monkeypatch.setattr("tensorpier_server.devices.model_cache._can_write", lambda _: False)  # root can write anywhere
    with model_cache(tmp_path) as overlay:
        assert (overlay / "v1/old").read_text() == "compiled"
        (overlay / "v1/new").write_text("compiled")
    assert (overlay.exists(), [file.name for file in (tmp_path / "models/v1").iterdir()]) == (False, ["old"])


@pytest.mark.slow
def test_a_server_serves_under_its_tables_and_reports_them(tmp_path):
    onnx_models.save(onnx_models.scale(2), tmp_path / "net.onnx")
    tables = (
        '[model.net]\nsource = "net.onnx"\nmax_batch_size = 2\npad_inputs = ["x"]\n[model.colours]\ncuda_graphs = false'
    )
    (tmp_path / "server.toml").write_text(f"example = true\nexact_fp32 = true\n{tables}")
    with Server("--config", tmp_path / "server.toml") as server, server.client("http") as pier:
        for name, expected in [
            ("net", {"max_batch_size": "2", "pad_inputs": "x"}),
            ("colours", {"cuda_graphs": "false"}),
        ]:
            parameters = server.http("GET", f"/v2/models/{name}/config").json()["parameters"]
            assert {key: each["string_value"] for key, each in parameters.items() if key in CHOICES} == expected
        assert server.http("GET", "/v2/models/colours/ready").code == 200
        assert (pier.infer("net", {"x": np.ones((2, 3), np.float32)})["y"] == 2).all()
