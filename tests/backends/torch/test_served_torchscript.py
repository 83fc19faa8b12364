"""TorchScript models in a real server, in the folders that Triton serves."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton

from tensorpier import OdlaStatus
from tests.backends.torch.test_sources import Marks
from tests.backends.torch.test_torchscript import scripted
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.keyed_server import KeyedServer, key_of, refusal
from tests.support.torch_models import TABLE, Function, mlp, save_script, tensors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")]

LIBTORCH = 'platform: "pytorch_libtorch" backend: "pytorch" '
BATCHED = LIBTORCH + "max_batch_size: 8 dynamic_batching { } "
MLP = tensors("input", "INPUT__0", dims="4") + tensors("output", "OUTPUT__0", dims="3")
PARAMETERS = "".join(
    f'parameters {{ key: "{key}" value {{ string_value: "true" }} }} '
    for key in ("DISABLE_OPTIMIZED_EXECUTION", "INFERENCE_MODE", "ENABLE_NVFUSER", "ENABLE_WEIGHT_SHARING")
)
WARM_UP = 'model_warmup { name: "w" batch_size: 2 inputs { key: "INPUT__0" value { dims: 4 zero_data: true } } }'
STATE = """sequence_batching {
  control_input { name: "START__1" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [ 0, 1 ] } }
  state { input_name: "INPUT_STATE__2" output_name: "OUTPUT_STATE__1" data_type: TYPE_FP32 dims: [ 1 ] } }"""


@pytest.fixture(scope="module", params=["cpu", "torch-cpu"])
def served(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("torchscript")
    models = root / "models"

    def write(name, config, module, *example, file="model.pt"):
        save_script(models / name / "1" / file, module, *example)
        (models / name / "config.pbtxt").write_text(config)

    one_to_one = tensors("input", "x", dims="1") + tensors("output", "y", dims="1")
    write("mlp", BATCHED + MLP + PARAMETERS + WARM_UP, mlp(), torch.ones(1, 4))
    for file in ("model.onnx", "model.bin"):
        config = f'{LIBTORCH} max_batch_size: 2 default_model_filename: "{file}" {MLP}'
        write(file.replace(".", "_"), config, mlp(), torch.ones(1, 4), file=file)
    lookup = tensors("input", "x", kind="INT64", dims="1", more="reshape { }") + tensors("output", "y", dims="4")
    write("lookup", BATCHED + lookup, scripted("def forward(self, x):\n  return self.table[x]", table=TABLE))
    counting = scripted("def forward(self, x):\n  return x.mul_(2) + self.calls.add_(1)", calls=torch.zeros(1))
    write("counting", BATCHED + one_to_one, counting)
    texts = tensors("input", "x", kind="STRING", dims="1") + tensors("output", "y", kind="STRING", dims="1")
    write("texts", BATCHED + texts, scripted("def forward(self, x: List[str]):\n  return [s + s for s in x]"))
    sums = "def forward(self, x, start, state):\n  total = x + torch.where(start.view(-1, 1) > 0, 0.0, state)\n"
    write("sums", LIBTORCH + "max_batch_size: 4 " + one_to_one + STATE, scripted(sums + "  return total, total"))
    save_script(models / "flat.pt", mlp(), torch.ones(1, 4))
    save_script(models / "spin.pt", Function(torch.neg), torch.ones(1))
    onnx_models.save(onnx_models.spin(), models / "spin.onnx")
    (models / "pickled/1").mkdir(parents=True)
    for path in ("stray.pt", "pickled/1/model.pt"):
        torch.save(Marks(root / "mark"), models / path)
    tenants = {"a": {"admin": True, "upload": True}, "b": {}}
    with KeyedServer(root, tenants, models=models, device=request.param, short_lane=False) as server:
        server.root = root
        yield server


@pytest.fixture
def pier(served):
    with served.tenant("a") as client:
        yield client


def due(x):
    return mlp()(torch.tensor(x)).detach().numpy()


def test_tritons_client_calls_it(served):
    headers, x = {"Authorization": f"Bearer {key_of('b')}"}, floats(2, 4)
    with triton.InferenceServerClient(served.address("http")) as client:
        assert client.get_model_metadata("mlp", headers=headers)["platform"] == "pytorch_libtorch"
        for name in ("mlp", "model_onnx", "model_bin"):
            given = triton.InferInput("INPUT__0", [2, 4], "FP32").set_data_from_numpy(x)
            np.testing.assert_allclose(client.infer(name, [given], headers=headers).as_numpy("OUTPUT__0"), due(x), 1e-5)
    assert "'mlp' version 1 is warmed up" in served.log()


def test_declared_rows_share_a_batch_only_within_a_tenant(served, pier):
    before = served.statistics("texts")["execution_count"]
    with served.tenant("b") as other, ThreadPoolExecutor(6) as pool:
        with served.device_held():
            given = [{"x": np.array([[f"é{at}".encode()]], np.object_)} for at in range(6)]
            calls = [pool.submit((pier, other)[at % 2].infer, "texts", given[at]) for at in range(6)]
            served.wait_for_queue(6)
        assert [call.result()["y"].tolist() for call in calls] == [(each["x"] * 2).tolist() for each in given]
    assert 2 <= served.statistics("texts")["execution_count"] - before < 6


def test_a_bad_index_costs_its_batch_nothing(served, pier):
    with ThreadPoolExecutor(3) as pool:
        with served.device_held():
            good, bad, last = (pool.submit(pier.infer, "lookup", {"x": np.array([[at]])}) for at in (1, 10, 9))
            served.wait_for_queue(3)
        assert "out of bounds" in refusal(OdlaStatus.INVALID_PARAM, bad.result)
        np.testing.assert_array_equal([good.result()["y"][0], last.result()["y"][0]], TABLE[[1, 9]])


def test_it_changes_neither_a_resident_tensor_nor_itself(pier):
    resident = pier.put(np.ones((1, 1), np.float32))
    assert [pier.infer("counting", {"x": resident})["y"].item() for _ in range(3)] == [3, 3, 3]


def test_a_sequence_has_its_controls_and_state(served):
    def step(number, **parameters):
        given = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [number]}
        body = {"inputs": [given], "parameters": {"sequence_id": 1, **parameters}}
        return served.http("POST", "/v2/models/sums/infer", body).json()["outputs"][0]["data"]

    assert [step(2, sequence_start=True), step(3), step(4, sequence_end=True)] == [[2], [5], [9]]


def test_checkpoints_are_skipped_or_named(served, pier):
    reasons = {row["name"]: row["reason"] for row in pier.models() if row["state"] != "READY"}
    assert list(reasons) == ["pickled"] and "checkpoint or state_dict" in reasons["pickled"]
    assert not (served.root / "mark").exists()


def test_a_clients_config_may_repeat_the_operators_platform(served):
    config = served.http("GET", "/v2/models/model_bin/config").json()
    body = {"parameters": {"config": json.dumps(config)}}
    assert served.http("POST", "/v2/repository/models/model_bin/load", body).code == 200


@pytest.mark.parametrize("name", ["model.pt", "model.onnx"])
def test_it_cannot_be_uploaded(pier, tmp_path, name):
    save_script(tmp_path / "upload/1" / name, mlp(), torch.ones(1, 4))
    refusal(OdlaStatus.INVALID_PARAM, pier.upload, tmp_path / "upload", progress=False)


def test_it_serves_again_after_a_restart(served, pier):
    served.kill_worker()
    np.testing.assert_allclose(pier.infer("flat", {"x": floats(3, 4)})["output0"], due(floats(3, 4)), 1e-5)
