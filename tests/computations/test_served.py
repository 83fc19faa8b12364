"""Saved computations and Triton's ensembles, in the model folder and through a stock client."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tensorpier.protocol.computations import write_computation
from tests.support import onnx_models, plugins
from tests.support.keyed_server import MIB, KeyedServer, key_of, refusal
from tests.support.shared_objects import SharedObject
from tests.support.stock_client import StockClient

FORMAT_1 = Path(__file__).with_name("format-1.computation")
X = np.array([[1, -9, 3], [8, 2, 6]], np.float32)


def tensor(name, dims="3", more=""):
    return f'{{ name: "{name}" data_type: TYPE_FP32 dims: [ {dims} ] {more} }}'


def step(model, inputs, outputs, version=-1):
    maps = [("input_map", pair) for pair in inputs.items()] + [("output_map", pair) for pair in outputs.items()]
    fields = " ".join(f'{kind} {{ key: "{key}" value: "{value}" }}' for kind, (key, value) in maps)
    return f'{{ model_name: "{model}" model_version: {version} {fields} }}'


PLAIN_X, PLAIN_Y = tensor("X"), tensor("Y")


def ensemble(*steps, rows=8, given=PLAIN_X, output=PLAIN_Y):
    return (
        f'platform: "ensemble"\r\nmax_batch_size: {rows}\r\ninput [ {given} ]\r\noutput [ {output} ]\r\n'
        f"ensemble_scheduling {{ step [ {', '.join(steps)} ] }}\r\n"
    )


def through(model, **options):
    return ensemble(step(model, {"x": "X"}, {"y": "Y"}), **options)


ENSEMBLES = {
    "pipeline": ensemble(
        step("pair", {"a": "ten", "b": "two"}, {"difference": "Y"}),
        step("scale", {"x": "X"}, {"y": "ten"}),
        step("scale", {"x": "X"}, {"y": "two"}, version=2),
    ),
    "nested": ensemble(step("pipeline", {"X": "X"}, {"Y": "half"}), step("pipeline", {"X": "half"}, {"Y": "Y"})),
    "unbatched": through("scale", rows=0),
    "labelled": through("scale", output=tensor("Y", more='label_filename: "labels.txt"')),
    "inheriting": ensemble(step("labelled", {"X": "X"}, {"Y": "Y"})),
    "reshaped": through(
        "scale",
        given=tensor("X", "2, 2", "reshape { shape: [ 4 ] }"),
        output=tensor("Y", "4, 1", "reshape { shape: [ 4 ] }"),
    ),
    "lenient": through("scale", given=tensor("X", more="optional: true")),
    "lacking": through("absent"),
    "mistyped": through("scale", output=tensor("Y").replace("FP32", "INT8")),
    "chicken": ensemble(step("egg", {"X": "X"}, {"Y": "Y"})),
    "egg": ensemble(step("chicken", {"X": "X"}, {"Y": "Y"})),
    "empty": 'platform: "ensemble"',
    **{f"many{number}": through("scale") for number in range(10)},  # more than load at once
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("computations")


@pytest.fixture(scope="module")
def serving(folder):
    models = folder / "models"
    onnx_models.save(onnx_models.add_and_subtract(), models / "pair.onnx")
    for version in (2, 10):
        onnx_models.save(onnx_models.scale(version), models / f"scale/{version}/model.onnx")
    for name, config in ENSEMBLES.items():
        (models / name / ("1" if name != "nested" else "")).mkdir(parents=True)
        (models / name / "config.pbtxt").write_text(config)
    (models / "labelled/labels.txt").write_text("first\nsecond\nthird\n")
    shutil.copy(FORMAT_1, models / "released.computation")
    (models / "torn.computation").write_bytes(FORMAT_1.read_bytes()[:-40])
    with zipfile.ZipFile(models / "later.computation", "w") as archive:
        archive.writestr("computation.json", json.dumps({"format": 2}))
    tenants = {"admin": {"admin": True}, "narrow": {"models": ["pipeline"]}}
    (clip,) = plugins.write(folder, {"clip": plugins.SOURCES["clip"]})
    settings = {"user_op": [clip], "system_shared_memory": True, "device_memory": "4MiB"}
    with KeyedServer(folder, tenants, models=models, **settings) as server:
        yield server


@pytest.fixture
def admin(serving):
    with serving.tenant("admin") as pier:
        yield pier


def test_an_ensemble_runs_for_a_stock_client_and_its_members_are_counted(serving, door):
    stock = StockClient(serving, door, f"Bearer {key_of('admin')}")
    before = serving.statistics("pair")["inference_count"]
    assert stock.infer("pipeline", {"X": X})["Y"].tolist() == (8 * X).tolist()
    assert stock.infer("nested", {"X": X})["Y"].tolist() == (64 * X).tolist()
    assert serving.statistics("pair")["inference_count"] == before + 3 * len(X)
    assert serving.statistics("nested")["execution_count"] > 0


@pytest.mark.parametrize("model", ["labelled", "inheriting"])
def test_an_ensemble_takes_shared_memory_and_gives_classes(serving, door, model):
    stock = StockClient(serving, door, f"Bearer {key_of('admin')}")
    with SharedObject(X.nbytes) as memory:
        memory.write(X)
        stock.region(door + model, memory)
        inputs, outputs = [stock.tensor_in(door + model, "X", X)], [stock.output("Y", class_count=1)]
        found = stock.call("infer", model, inputs, outputs=outputs).as_numpy("Y")
    assert found.tolist() == [[b"30.000000:2:third"], [b"80.000000:0:first"]]


def test_an_ensemble_keeps_to_its_config(serving, admin):
    metadata = admin.model_metadata("pipeline")
    assert (metadata["platform"], metadata["outputs"][0]["shape"]) == ("ensemble", [-1, 3])
    assert "at most 8 rows" in refusal(OdlaStatus.INVALID_PARAM, admin.infer, "pipeline", {"X": np.tile(X, (5, 1))})
    assert admin.infer("unbatched", {"X": X[0]})["Y"].tolist() == [10, -90, 30]
    assert admin.infer("many9", {"X": X})["Y"].tolist() == (10 * X).tolist()


def test_an_ensemble_reshapes_its_own_inputs_and_outputs(admin):
    x = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    with admin.put(x) as resident:
        for given in (x, resident):
            assert admin.infer("reshaped", {"X": given})["Y"].tolist() == (10 * x).reshape(2, 4, 1).tolist()


def test_an_ensembles_optional_input_may_feed_a_model_that_needs_it(admin):
    assert admin.infer("lenient", {"X": X})["Y"].tolist() == (10 * X).tolist()
    assert "step 'scale': input 'x' is missing" in refusal(OdlaStatus.INVALID_PARAM, admin.infer, "lenient", {})


def test_what_cannot_load_says_why(admin):
    reasons = {state["name"]: state["reason"] for state in admin.models() if state["state"] != "READY"}
    assert "step 'absent': there is no model 'absent'" in reasons.pop("lacking")
    assert "output 'Y' must be INT8, but is FP32" in reasons.pop("mistyped")
    assert "in a cycle" in reasons.pop("chicken")
    assert "in a cycle" in reasons.pop("egg")
    assert "no step" in reasons.pop("empty")
    assert "torn.computation is not a saved computation" in reasons.pop("torn")
    assert "has format 2" in reasons.pop("later")
    assert not reasons


def test_the_right_to_an_ensemble_is_no_right_to_its_members(serving):
    def build(graph):
        return graph.infer("scale", {"x": graph.argument("x", np.float32)})

    with serving.tenant("narrow") as pier:
        assert pier.infer("pipeline", {"X": X})["Y"].tolist() == (8 * X).tolist()
        assert "may not use" in refusal(OdlaStatus.FAILURE, pier.computation, build)
    steps = [{"model": "scale", "inputs": {"x": "x"}, "outputs": {"y": "y"}}]
    described = {"arguments": [{"name": "x", "datatype": "FP32"}], "steps": steps, "outputs": {"y": "y"}}
    assert serving.http("POST", "/v1/computations", {"computation": described}, key=key_of("narrow")).code == 403


def test_loading_an_ensemble_loads_its_members(admin):
    admin.unload("pair")
    assert "step 'pair': " in refusal(OdlaStatus.FILE_NOT_EXIST, admin.infer, "pipeline", {"X": X})
    admin.load("pipeline")
    assert admin.infer("pipeline", {"X": X})["Y"].tolist() == (8 * X).tolist()


def test_a_saved_computation_is_served_with_its_resident_constants(serving, admin, folder, door):
    with admin.put(np.eye(3, dtype=np.float32)[::-1]) as mirror:

        def build(graph):
            (mirrored,) = graph.run_op("fully_connected", [graph.argument("x", np.float32, (None, 3)), mirror])
            (clipped,) = graph.run_op("clip", [mirrored], {"limits": [0, 7]})
            return graph.infer("scale", {"x": clipped}, version=2)

        with admin.computation(build) as computation:
            (folder / "models" / door / "3").mkdir(parents=True)
            computation.save(folder / "models" / door / "3/model.computation")
    admin.load(door)
    stock = StockClient(serving, door, f"Bearer {key_of('admin')}")
    assert stock.infer(door, {"x": X})["y"].tolist() == [[6, 0, 2], [12, 4, 14]]
    assert admin.model_metadata(door)["versions"] == ["3"]


def test_a_reload_needs_no_room_for_two_copies_of_the_constants(admin, folder):
    described = json.dumps({"format": 1, "steps": [], "outputs": {"y": "table"}}).encode()
    for value in (1, 2):
        write_computation(folder / "models/large.computation", described, {"table": np.full(3 * MIB, value, np.uint8)})
        admin.load("large")
        assert admin.infer("large", {})["y"][0] == value


def test_a_file_of_format_1_opens(admin):
    """The file was written by the first release that had computations. It must never be written again."""
    with admin.computation(FORMAT_1) as opened:
        for found in (opened.run({"x": X}), admin.infer("released", {"x": X})):
            assert {name: array.tolist() for name, array in found.items()} == {
                "best": [[12], [32]],
                "words": [b"a", b""],
            }
