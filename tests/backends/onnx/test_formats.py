"""What Triton's ONNX models bring: overridable initializers, custom ops, .ort files, ZipMap outputs and locales."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.onnx_models import FLOAT, INT64, TABLE, model, node, save, value
from tests.support.onnx_runners import load_file, load_model, run

STRING = TensorProto.STRING
TEXTS = np.array([text.encode() for text in ("ÉCOLE", "Straße", "ΑΒΓ", "Москва", "東京", "ÜBER")], np.object_)
OVERRIDE = 'input {{ name: "{}" data_type: TYPE_{} dims: [ {} ] optional: true }}'
EXTENSIONS = 'model_operations { op_library_filename: "ops.so" }'


def with_domain(built, domain):
    built.opset_import.append(helper.make_opsetid(domain, 1))
    return built


def weighted():
    """The negation of `k` would be folded if that were a constant."""
    nodes = [node("Neg", ["k"], ["minus"]), node("Mul", ["x", "minus"], ["y"])]
    inputs = [value("x", FLOAT, ["n", 2]), value("k", FLOAT, [2])]
    return model(nodes, inputs, [value("y", FLOAT, ["n", 2])], k=np.full(2, -2, np.float32))


def picking():
    inputs = [value("x", FLOAT, ["n", 4]), value("table", FLOAT, ["size", 4]), value("at", INT64, [1])]
    nodes = [node("Gather", ["table", "at"], ["row"]), node("Add", ["x", "row"], ["y"])]
    return model(nodes, inputs, [value("y", FLOAT, ["n", 4])], table=TABLE, at=np.array([7]))


def classifier(**labels):
    """As skl2onnx exports a logistic regression."""
    own = {"classlabels_ints" if key.endswith("64s") else key: each for key, each in labels.items()}
    weights = {"coefficients": [1.0, 0, 0, 1, 0, 0], "intercepts": [0.0] * 3, "post_transform": "SOFTMAX"}
    nodes = [
        node("LinearClassifier", ["x"], ["label", "scores"], domain="ai.onnx.ml", **weights, **own),
        node("ZipMap", ["scores"], ["probability"], domain="ai.onnx.ml", **labels),
    ]
    key = STRING if "classlabels_strings" in labels else INT64
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(key, helper.make_tensor_type_proto(FLOAT, [])))
    outputs = [value("label", key, [None]), helper.make_value_info("probability", maps)]
    return with_domain(model(nodes, [value("x", FLOAT, [None, 2])], outputs), "ai.onnx.ml")


def on_text(*nodes):
    return model(nodes, [value("x", STRING, ["n"])], [value("y", STRING, ["m"])])


def shouting():
    return with_domain(on_text(node("StringUpper", ["x"], ["y"], domain="ai.onnx.contrib")), "ai.onnx.contrib")


def save_ort(built, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(built.SerializeToString(), options)
    return path


def write(folder, built, config, name="model.onnx"):
    (folder / "1").mkdir(parents=True)
    (folder / "1" / name).write_bytes(built.SerializeToString())
    (folder / "config.pbtxt").write_text(config)
    return folder


@pytest.fixture(scope="module")
def library():
    # Its import changes the environment, and with it the protobuf implementation of every later process.
    with mock.patch.dict(os.environ):
        return pytest.importorskip("onnxruntime_extensions").get_library_path()


@pytest.fixture(scope="module", params=["cpu", pytest.param("torch-cpu", marks=pytest.mark.slow)])
def served(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    models = root / "models"
    write(models / "weighted", weighted(), "max_batch_size: 4 dynamic_batching { }" + OVERRIDE.format("k", "FP32", 2))
    write(models / "unlisted", weighted(), "")
    write(models / "picking", picking(), OVERRIDE.format("at", "INT64", 1) + OVERRIDE.format("table", "FP32", "-1, 4"))
    write(models / "pets", classifier(classlabels_strings=["cat", "élan", "dog"]), "")
    for name in ("model.pt", "model.pt2", "model.py", "model.plan"):
        config = f'platform: "onnxruntime_onnx" default_model_filename: "{name}"'
        write(models / name.replace(".", "_"), onnx_models.scale(3), config, name)
    save_ort(onnx_models.lookup(), models / "compact/1/model.ort")
    save_ort(onnx_models.scale(5), models / "both.ort")
    save(onnx_models.scale(4), models / "both.onnx")
    save(onnx_models.spin(), models / "spin.onnx")
    tenants = {"a": {"admin": True, "upload": True}, "b": {}, "small": {"upload": True, "memory": 3 * 2**20}}
    with KeyedServer(root, tenants, models=models, device=request.param, short_lane=False) as server:
        server.models = models
        yield server


@pytest.fixture
def pier(served):
    with served.tenant("a") as client:
        yield client


def load_with(served, name, **config):
    return served.http("POST", f"/v2/repository/models/{name}/load", {"parameters": {"config": json.dumps(config)}})


def test_an_override_reaches_only_its_own_request(served, pier):
    def call(number):
        x, k = floats(1 + number % 2, 2) + number, np.full(2, number, np.float32)
        outputs = (pier, other)[number % 2].infer("weighted", {"x": x, "k": k} if number % 3 else {"x": x})
        np.testing.assert_array_equal(outputs["y"], x * (-k if number % 3 else 2))

    with served.tenant("b") as other, ThreadPoolExecutor(12) as pool:
        with served.device_held():
            calls = [pool.submit(call, number) for number in range(12)]
            served.wait_for_queue(12)
        for each in calls:
            each.result()
    assert 8 < served.statistics("weighted")["execution_count"] < 12
    reported = served.http("GET", "/v2/models/weighted/config").json()["input"]
    assert [each["dims"] for each in reported if each.get("optional")] == [[2]]


def test_an_initializer_that_the_config_does_not_list_is_a_constant(pier):
    assert "unknown" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, "unlisted", {"x": floats(1, 2), "k": floats(2)})


def test_overridden_indices_and_tables_are_guarded(pier):
    def pick(**overrides):
        return pier.infer("picking", {"x": np.zeros((1, 4), np.float32), **overrides})["y"][0].tolist()

    assert (pick(), pick(at=np.array([2]))) == (TABLE[7].tolist(), TABLE[2].tolist())
    assert pick(at=np.array([15]), table=np.vstack([TABLE, -TABLE])) == (-TABLE[5]).tolist()
    assert "input 'at' gives" in refusal(OdlaStatus.INVALID_PARAM, pick, at=np.array([10]))
    assert "out of range" in refusal(OdlaStatus.INVALID_PARAM, pick, table=TABLE[:3])


def test_a_zip_map_is_served_as_scores_with_its_labels(served, pier, tmp_path):
    save(classifier(classlabels_int64s=[30, 10, 20]), tmp_path / "numbers.onnx")
    pier.upload(tmp_path / "numbers.onnx", progress=False)
    x = np.array([[0, 2], [3, 0]], np.float32)
    scores = np.exp(np.pad(x, [(0, 0), (0, 1)]))
    request = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": x.tolist()}],
        "outputs": [{"name": "probability", "parameters": {"classification": 1}}],
    }
    for name, best in (("pets", ["1:élan", "0:cat"]), ("numbers", ["1:10", "0:30"])):
        np.testing.assert_allclose(pier.infer(name, {"x": x})["probability"], scores / scores.sum(1)[:, None], 1e-5)
        (output,) = served.http("POST", f"/v2/models/{name}/infer", request).json()["outputs"]
        assert [text.partition(":")[2] for text in output["data"]] == best
    assert "'pets' version 1 is loaded (onnxruntime_onnx, CPUExecutionProvider); requests are batched" in served.log()


def test_a_zip_map_of_one_vector_in_a_model_without_standard_ops(tmp_path):
    zip_map = node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    built = with_domain(model([zip_map], [value("x", FLOAT, [2])], [onnx.ValueInfoProto(name="y")]), "ai.onnx.ml")
    del built.opset_import[0]
    np.testing.assert_array_equal(run(load_model(built, tmp_path), x=floats(2))["y"], floats(2))


@pytest.mark.parametrize("locale", [{}, {"locale": ""}, {"locale": "fr_FR.UTF-8"}, {"locale": "xx_NOWHERE"}])
def test_text_is_normalised_without_its_locale(tmp_path, locale):
    lower = node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", stopwords=["über"], **locale)
    lowered = run(load_model(on_text(lower), tmp_path), x=TEXTS)["y"]
    assert [text.decode() for text in lowered] == ["école", "straße", "αβγ", "москва", "東京"]


def test_a_locale_with_rules_of_its_own_is_not_replaced(tmp_path):
    built = on_text(node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", locale="tr_NOWHERE"))
    assert "tr_NOWHERE" in refusal(OdlaStatus.INVALID_PARAM, load_model, built, tmp_path)


def test_an_ort_file_is_guarded_and_batched_and_gives_way_to_its_onnx_file(served, pier):
    np.testing.assert_array_equal(pier.infer("compact", {"ids": np.array([3])})["vectors"], TABLE[[3]])
    assert "input 'ids'" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, "compact", {"ids": np.array([10])})
    assert "'compact' version 1 is loaded (onnxruntime_onnx, CPUExecutionProvider); requests are bat" in served.log()
    assert pier.infer("both", {"x": np.ones((1, 1), np.float32)})["y"] == 4


def test_an_ort_file_with_a_zip_map_and_one_that_is_cut_short(tmp_path):
    path = save_ort(classifier(classlabels_int64s=[0, 1, 2]), tmp_path / "model.ort")
    assert run(load_file(path), x=floats(5, 2))["probability"].shape == (5, 3)
    os.truncate(path, 100)
    refusal(OdlaStatus.INVALID_PARAM, load_file, path)


@pytest.mark.parametrize("name", ["model.ort", "model.onnx"])
def test_an_ort_file_cannot_be_uploaded(pier, tmp_path, name):
    save_ort(onnx_models.scale(1), tmp_path / "compact/1" / name)
    assert "only ONNX" in refusal(OdlaStatus.INVALID_PARAM, pier.upload, tmp_path / "compact", progress=False)


@pytest.mark.parametrize("name", ["model_pt", "model_pt2", "model_py", "model_plan"])
def test_the_platform_outranks_the_suffix(pier, name):
    assert pier.infer(name, {"x": np.ones((1, 1), np.float32)})["y"] == 3


@pytest.mark.parametrize("backend", ["python", "pytorch"])
@pytest.mark.parametrize("name", ["notes.txt", "script.py", "model.onnx"])
def test_a_clients_config_cannot_have_a_file_run(served, backend, name):
    if not (path := served.models / "unlisted/1" / name).exists():
        path.write_text(f"open({str(served.models / '.mark')!r}, 'w')")
    assert load_with(served, "unlisted", backend=backend, default_model_filename=name).code == 403
    assert not (served.models / ".mark").exists()


@pytest.mark.parametrize(
    ("name", "config"), [("export.py", {"default_model_filename": "export.py"}), ("model.py", {"backend": "python"})]
)
def test_a_clients_config_cannot_choose_a_script_that_looks_like_a_model(served, name, config):
    mark = served.models / ".mark"
    (served.models / "unlisted/1" / name).write_text(f"open({str(mark)!r}, 'w')\nclass Net:\n  def predict(self): ...")
    assert load_with(served, "unlisted", **config).code == 403
    assert not mark.exists()


def test_only_the_operator_names_op_libraries(served, pier, library, tmp_path):
    hello = {"x": np.array([b"hello"], np.object_)}
    shutil.copy(library, write(served.models / "shouting", shouting(), EXTENSIONS) / "ops.so")
    pier.load("shouting")
    assert pier.infer("shouting", hello)["y"] == b"HELLO"
    assert load_with(served, "shouting", max_batch_size=0).code == 200
    assert pier.infer("shouting", hello)["y"] == b"HELLO"
    assert load_with(served, "unlisted", model_operations={"op_library_filename": [library]}).code == 403

    upload = write(tmp_path / "upload", shouting(), EXTENSIONS.replace("ops.so", library))
    assert "op library" in refusal(OdlaStatus.FAILURE, pier.upload, upload, progress=False)


def test_a_library_serves_only_the_model_that_names_it(library, tmp_path):
    load_model(shouting(), tmp_path, op_libraries=(library,))
    assert "StringUpper" in refusal(OdlaStatus.INVALID_PARAM, load_model, shouting(), tmp_path)
    assert "absent.so" in refusal(OdlaStatus.DL_ERROR, load_model, shouting(), tmp_path, op_libraries=("absent.so",))


def test_an_upload_counts_against_the_quota_at_its_loaded_size(served, pier, tmp_path):
    def halves(size):
        ends = ([value(name, TensorProto.FLOAT16, ["n", size])] for name in "xy")
        save(model([node("MatMul", ["x", "w"], ["y"])], *ends, w=np.ones((size, size), np.float16)), path)
        return path

    def on_device():
        return pier.devices()["in_use"][0]["memory_used"]

    path, before = tmp_path / "halves.onnx", on_device()
    with served.tenant("small") as small:
        small.upload(halves(512), progress=False)
        assert usage(small)["memory_bytes"] == on_device() - before


def test_an_uploaded_git_lfs_pointer_is_named(pier, tmp_path):
    (path := tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refusal(OdlaStatus.INVALID_PARAM, pier.upload, path, progress=False)
