"""Triton's Python API, as unmodified model.py files use it."""

import ast
import json
from pathlib import Path

import numpy as np
import pytest

import tensorpier_server
from tensorpier import OdlaStatus
from tests.support.keyed_server import refusal
from tests.support.python_models import BATCHED, DECOUPLED, DOUBLES, TENSORS, flat, row, write
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

_TELLS = """
def initialize(self, args):
    import helper
    from . import helper as relative
    self.args = args
    self.files = [helper.VALUE, relative.VALUE]
    for path in ("1/words.txt", "../doubles/config.pbtxt"):
        self.files.append(open(os.path.join(args["model_repository"], path)).read())
    pb_utils.Logger.log_info("a logged line")
    print("a printed line")
    pb_utils.MetricFamily(name="n", description="d", kind=pb_utils.MetricFamily.COUNTER).Metric(labels={}).increment(1)

def execute(self, requests):
    return [
        note({
            "args": self.args, "files": self.files, "dir": pb_utils.get_model_dir(), "id": each.request_id(),
            "parameters": json.loads(each.parameters()), "outputs": sorted(each.requested_output_names()),
            "ready": [pb_utils.is_model_ready(name) for name in ("doubles", "absent")],
            "ours": [name for name in os.environ if name.startswith("TENSORPIER")],
        })
        for each in requests
    ]

def finalize(self):
    print("it is finalized")
"""
_ECHOES = """
def execute(self, requests):
    for tensor in requests[0].inputs():
        tensor.as_numpy()[...] = tensor.as_numpy()  # inputs can be written to
    return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""
_COMPLETES = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [2]})
    config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [2]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config

def initialize(self, args):
    output = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "y")
    assert pb_utils.triton_string_to_numpy(output["data_type"]) is np.float32

async def execute(self, requests):
    await asyncio.sleep(0)
    packed = [pb_utils.Tensor.from_dlpack("y", request.inputs()[0].to_dlpack()) for request in requests]
    return [pb_utils.InferenceResponse([tensor]) for tensor in packed]
"""
_FAILS = """
def execute(self, requests):
    code = int(x_of(requests[0])[0])
    if code == 0:
        return [pb_utils.InferenceResponse(error=pb_utils.TritonError("no JPEG", pb_utils.TritonError.INVALID_ARG))]
    if code == 1:
        return [pb_utils.InferenceResponse([], pb_utils.TritonError("it broke"))]
    if code == 2:
        raise ValueError("no JPEG")
    if code == 3:
        pb_utils.no_such_name
    if code == 4:
        return [reply(np.zeros(3_000_000))]
    return []
"""
_COUNTS = """
def execute(self, requests):
    for request in requests:
        threading.Thread(target=self.count, args=(request.get_response_sender(), *x_of(request))).start()

def count(self, sender, count, width=1):
    for number in range(int(count)):
        if sender.is_cancelled():
            print("cancelled at", number)
            break
        sender.send(reply([number] * int(width)))
    sender.send(flags=FINAL)
"""
_CALLS = """
async def execute(self, requests):
    x = x_of(requests[0])
    if x[0] < 0:
        return [call("absent", x).exec()]
    first, second = await asyncio.gather(call("doubles", x).async_exec(), call("doubles", x + 1).async_exec())
    counted = [y_of(each)[0] for each in call("counts", x[:1]).exec(decoupled=True) if each.output_tensors()]
    return [reply(y_of(first) + y_of(second) + sum(counted))]
"""
_CALLS_EARLY = """
def initialize(self, args):
    asyncio.run(asyncio.sleep(0))
    self.early = y_of(call("doubles", np.ones(1, np.float32)).exec())

async def execute(self, requests):
    for request in requests:
        for _ in range(2):
            doubled = y_of(await call("doubles", x_of(request)).async_exec())
            request.get_response_sender().send(reply(self.early + doubled))
        request.get_response_sender().send(flags=FINAL)
"""
_JOINS = """
class Joins:
    def load(self, path="1.txt"):
        self.offset = float(open(path).read())

    async def predict(self, inputs):
        time.sleep(0.02)
        return {"y": inputs["x"] + self.offset, "rows": np.full(len(inputs["x"]), len(inputs["x"]))}
"""
_TELLS_BATCH = """
def execute(self, requests):
    time.sleep(0.02)
    return [note([x_of(each).shape for each in requests]) for _ in requests]
"""
_ACCUMULATES = """
def initialize(self, args):
    self.sums = {}

def execute(self, requests):
    for position, request in enumerate(requests):
        flag = lambda name: pb_utils.get_input_tensor_by_name(request, name).as_numpy().item()
        if flag("READY"):
            self.sums[position] = x_of(request) + (0 if flag("START") else self.sums[position])
        if x_of(request).item() == 99:
            os._exit(1)
    return [reply(self.sums.get(position, [[0]])) for position in range(len(requests))]
"""
_SEQUENCES = """max_batch_size: 4 instance_group [{count: 2 kind: KIND_CPU}] sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input [{name: "START" control [{kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1]}]},
                 {name: "READY" control [{kind: CONTROL_SEQUENCE_READY fp32_false_true: [0, 1]}]}]}
"""
_WARMS = """
def initialize(self, args):
    self.seen = []

def execute(self, requests):
    self.seen.append(x_of(requests[0]).shape)
    return [note(self.seen)]
"""
_SHADOWS = """
def execute(self, requests):
    import statistics
    from .statistics import MEAN
    return [reply([statistics.mean([1, MEAN])])]
"""
_OWN_KEYS = {"PRECISION": "int8", "compile": "reduce-overhead", "max_batch_size": "${size}", "pad_inputs": "True"}
_PLAIN = """
from scaling import FACTOR

class Scaler:
    def load(self, folder):
        self.offset = float((folder / "offset.txt").read_text())

    def predict(self, inputs):
        return {"y": inputs["x"] * FACTOR + self.offset, "word": ["scaled"]}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    own = 'parameters {key: "k" value {string_value: "v"}}'
    write(folder, "tells", _TELLS, TENSORS + own, helper_py="VALUE = 7", words_txt="words")
    write(folder, "doubles", DOUBLES)
    listed = (f'parameters {{key: "{key}" value {{string_value: "{value}"}}}}' for key, value in _OWN_KEYS.items())
    write(folder, "shadows", _SHADOWS, TENSORS + " ".join(listed), statistics_py="MEAN = 3")
    write(folder, "echoes", _ECHOES, None)
    write(folder, "completes", _COMPLETES, None)
    write(folder, "fails", _FAILS)
    write(folder, "counts", _COUNTS, DECOUPLED)
    write(folder, "calls", _CALLS)
    write(folder, "calls_early", _CALLS_EARLY, DECOUPLED)
    joins = write(folder, "joins", "", "max_batch_size: 16 dynamic_batching {}", **{"1_txt": "1"})
    (joins / "model.py").write_text("import time, numpy as np" + _JOINS)
    write(folder, "even", _TELLS_BATCH, BATCHED)
    write(folder, "ragged", _TELLS_BATCH, BATCHED.replace("dims: [-1]", "dims: [-1] allow_ragged_batch: true", 1))
    write(folder, "sums", _ACCUMULATES, TENSORS + _SEQUENCES)
    sample = 'model_warmup [{count: 2 inputs {key: "x" value {dims: [6] zero_data: true}}}]'
    write(folder, "warms", _WARMS, TENSORS.replace("dims: [-1]", "dims: [6] reshape {shape: [2, 3]}", 1) + sample)
    write(folder, "broken", "def initialize(self, args):\n    import no_such_package\n" + DOUBLES)
    (folder / "plain.py").write_text(_PLAIN)
    (folder / "scaling.py").write_text("FACTOR = 3")
    (folder / "offset.txt").write_text("1")
    (folder / "yields.py").write_text("class M:\n  def predict(self, inputs):\n    yield from [inputs] * 3")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server("--models", folder, "--max-response=8MiB") as running:
        yield running


def told(outputs):
    return json.loads(outputs["note"][0])


def test_a_model_is_told_what_triton_would_tell_it(server):
    body = {
        "id": "mine",
        "parameters": {"p": 1},
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}],
    }
    seen = json.loads(server.http("POST", "/v2/models/tells/infer", body).json()["outputs"][0]["data"][0])
    args = seen.pop("args")
    config = json.loads(args.pop("model_config"))
    assert seen.pop("dir") == args.pop("model_repository") + "/1"
    assert seen == {
        "files": [7, 7, "words", TENSORS],
        "id": "mine",
        "parameters": {"p": 1},
        "outputs": ["note", "y"],
        "ready": [True, False],
        "ours": [],
    }
    kinds = {"model_instance_kind": "CPU", "model_instance_device_id": "0", "model_instance_name": "tells_0"}
    assert args == {"model_name": "tells", "model_version": "1", **kinds}
    assert (config["name"], config["max_batch_size"], config["parameters"]) == (
        "tells",
        0,
        {"k": {"string_value": "v"}},
    )
    assert config["input"][0].items() >= {"dims": [-1], "data_type": "TYPE_FP32", "optional": False}.items()
    assert config["instance_group"][0].items() >= {"kind": "KIND_CPU", "count": 1}.items()
    assert "model 'tells' version 1: a logged line" in server.log()
    assert "a printed line" in server.log()


def test_a_models_own_parameters_may_have_the_names_of_settings(server):
    reported = server.http("GET", "/v2/models/shadows/config").json()["parameters"]
    assert {key: each["string_value"] for key, each in reported.items()} == _OWN_KEYS


def test_a_file_beside_the_model_hides_no_installed_module(pier):
    assert pier.infer("shadows", flat(1))["y"] == 2


def test_a_reload_finalizes_the_old_instance_and_reads_the_new_files(server, folder):
    with server.client("http") as pier:
        (folder / "tells/1/helper.py").write_text("VALUE = 8")
        assert told(pier.infer("tells", flat(1)))["files"][0] == 7
        pier.load("tells")
        assert told(pier.infer("tells", flat(1)))["files"][0] == 8
        wait_until(lambda: "it is finalized" in server.log())
        (folder / "tells/1/helper.py").write_text("VALUE = 7")
        pier.load("tells")


def test_tensors_of_every_size_and_type_come_back_unchanged(pier):
    draw = np.random.default_rng(0)
    for size in [0, 1, 2047, 2048, 5000, 200_000, *draw.integers(0, 100_000, 8)]:
        numbers = draw.integers(0, 100, (size, 2))
        sent = {kind: numbers.astype(kind) for kind in ("bool", "float16", "int32", "float64")}
        sent["text"] = np.array([b"\0a\0" * (n % 5) for n in range(size // 10)], object)
        sent["scalar"] = np.array(size)
        echoed = pier.infer("echoes", sent)
        for name, array in sent.items():
            np.testing.assert_array_equal(echoed[name], array, strict=True)


def test_a_model_reads_resident_tensors_and_its_outputs_can_be_kept(pier):
    kept = pier.infer("doubles", {"x": pier.put(np.ones(10_000, np.float32))}, keep=True)
    assert (pier.infer("doubles", {"x": kept["y"]})["y"] == 4).all()


def test_a_model_completes_its_own_config(server, pier):
    assert pier.infer("completes", row(1, 2))["y"].tolist() == [[1, 2]]
    config = server.http("GET", "/v2/models/completes/config").json()
    assert (config["max_batch_size"], config["input"][0]["dims"], config["dynamic_batching"]) == (4, [2], {})
    assert "must have shape" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, "completes", row(1, 2, 3))


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        (0, OdlaStatus.INVALID_PARAM, "no JPEG"),
        (1, OdlaStatus.DL_ERROR, "it broke"),
        (2, OdlaStatus.INVALID_PARAM, "ValueError: no JPEG"),
        (3, OdlaStatus.DL_ERROR, "no_such_name of triton_python_backend_utils is not offered"),
        (4, OdlaStatus.MEM_ERROR, "max_response"),
        (5, OdlaStatus.DL_ERROR, "one response for each request"),
    ],
)
def test_errors_have_their_statuses(pier, code, status, text):
    assert text in refusal(status, pier.infer, "fails", flat(code))


def test_a_failed_load_names_its_cause(pier):
    assert "No module named 'no_such_package'" in refusal(OdlaStatus.UNRECOVERABLE_ERR, pier.infer, "broken", flat(1))


def test_many_responses_come_in_order(pier):
    for count in (0, 1, 200):
        assert [each["y"][0] for each in pier.stream("counts", flat(count))] == list(range(count))


def test_a_sender_waits_for_its_reader_and_hears_of_its_leaving(server, pier):
    before = server.log().count("cancelled at")
    responses = pier.stream("counts", flat(1e6, 100_000))
    next(responses)
    assert len(list(pier.stream("counts", flat(500)))) == 500
    assert next(responses)["y"][0] == 1
    responses.close()
    wait_until(lambda: server.log().count("cancelled at") > before)
    assert int(server.log().rpartition("cancelled at")[2].split()[0]) < 1000


def test_a_model_calls_others(pier):
    for width in (1, 50_000):
        assert (pier.infer("calls", flat(*[40] * width))["y"] == 80 + 82 + sum(range(40))).all()
    assert "'absent'" in refusal(OdlaStatus.FILE_NOT_EXIST, pier.infer, "calls", flat(-1))


def test_a_model_calls_others_while_it_loads_and_from_its_coroutines(server, pier):
    assert [each["y"].item() for each in pier.stream("calls_early", flat(5))] == [12, 12]
    assert [server.http("GET", path).code for path in ("/metrics", "/v1/overview", "/v1/usage")] == [200] * 3


def test_a_plain_class_gets_a_batchs_rows_joined(server, threads):
    with server.client("http") as pier:
        replies = list(threads.map(lambda n: pier.infer("joins", row(n)), range(48)))
    assert [each["y"].tolist() for each in replies] == [[[n + 1]] for n in range(48)]
    assert max(each["rows"].item() for each in replies) > 1


@pytest.mark.parametrize(("model", "mixes"), [("even", False), ("ragged", True)])
def test_only_ragged_inputs_share_a_batch_at_unequal_lengths(server, threads, model, mixes):
    with server.client("http") as pier:
        batches = list(threads.map(lambda n: told(pier.infer(model, row(*range(1 + n % 2)))), range(48)))
    assert max(map(len, batches)) > 1
    assert any(len({width for _, width in batch}) > 1 for batch in batches) == mixes


def test_sequences_keep_their_instances_and_positions(pier, threads):
    def add_up(first):
        with pier.sequence("sums") as sequence:
            return [sequence.infer(row(first + step))["y"].item() for step in range(10)]

    assert list(threads.map(add_up, range(8))) == [np.cumsum(range(n, n + 10)).tolist() for n in range(8)]


def test_a_sequence_is_not_rerun_after_a_crash(server):
    with server.client("http") as pier, pier.sequence("sums") as sequence:
        sequence.infer(row(1))
        assert "not rerun" in refusal(OdlaStatus.PARTITION_RESET, sequence.infer, row(99))
    assert server.log().count("of model 'sums' version 1 died") == 1


def test_warm_up_samples_run_first_and_inputs_are_reshaped(pier):
    seen = told(pier.infer("warms", flat(*range(6))))
    assert len(seen) >= 3
    assert {tuple(shape) for shape in seen} == {(2, 3)}


def test_a_plain_class_needs_no_config(pier):
    outputs = pier.infer("plain", flat(1, 2))
    assert (outputs["y"].tolist(), outputs["word"].tolist()) == ([4, 7], [b"scaled"])
    assert list(pier.infer("plain", flat(1), outputs=["word"])) == ["word"]
    assert "input 'x' is missing" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, "plain", {"z": np.ones(1)})
    assert "'z' is unknown" in refusal(OdlaStatus.INVALID_PARAM, pier.infer, "plain", flat(1), outputs=["z"])
    assert [each["x"].tolist() for each in pier.stream("yields", flat(5))] == [[5]] * 3
    assert "scaling" not in [state["name"] for state in pier.models()]


def test_an_instances_code_has_the_syntax_of_python_3_8():
    package = Path(tensorpier_server.__file__).parent
    for file in [*package.glob("backends/python/*.py"), package / "ipc/instance_messages.py"]:
        ast.parse(file.read_text(), feature_version=(3, 8))
