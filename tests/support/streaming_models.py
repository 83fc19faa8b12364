"""Python models that stream, keep state or show what they were given, as they would be written for Triton."""

import contextlib
import http.client
import json
from pathlib import Path

# Sends `count` responses, without end if that is negative, each with its number and `width` random bytes. With `ending`
# it then fails. It notes its progress in the file `log`, and waits before response 1 while `gate` exists.
COUNT = """
import json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            count = int(pb_utils.get_input_tensor_by_name(request, "count").as_numpy()[0])
            arguments = request.get_response_sender(), count, json.loads(request.parameters())
            threading.Thread(target=self.respond, args=arguments, daemon=True).start()

    def respond(self, sender, count, options):
        number = 0
        with open(options.get("log", os.devnull), "a", buffering=1) as log:
            while number != count and not sender.is_cancelled():
                while number == options.get("gate_at", 1) and os.path.exists(options.get("gate", "")):
                    time.sleep(0.005)
                data = np.random.default_rng(number).integers(0, 256, options.get("width", 0), np.uint8)
                outputs = [pb_utils.Tensor("number", np.array([number], np.int32)), pb_utils.Tensor("data", data)]
                sender.send(pb_utils.InferenceResponse(outputs))
                print(number, file=log)
                number += 1
                time.sleep(options.get("pause", 0))
            print("ended", file=log)
        if options.get("ending") == "error":
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("out of words")), FINAL)
        else:
            sender.send(flags=FINAL)
"""
ECHO = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        seen = {"id": request.request_id(), "parameters": json.loads(request.parameters())}
        seen["shapes"] = {tensor.name(): list(tensor.as_numpy().shape) for tensor in request.inputs()}
        text = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("text_output", text), pb_utils.Tensor("seen", np.array([json.dumps(seen)], object))]
        )
"""
# Returns the values that its sequence has had so far. `padding` only makes a request slow to arrive.
HISTORY = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, arguments):
        self.histories = {}

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        start, key, value = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy().item() for name in ("START", "ID", "value")
        )
        history = self.histories[key] = ([] if start else self.histories[key]) + [value]
        return pb_utils.InferenceResponse([pb_utils.Tensor("history", np.array([history], np.int32))])
"""
# It has no config, so it declares no inputs.
PLAIN = """
class Model:
    def load(self):
        pass

    def predict(self, inputs):
        return inputs | {"types": [f"{array.dtype.str} {array.shape}" for array in inputs.values()]}
"""
_CONFIGS = {
    "count": """
        model_transaction_policy { decoupled: true }
        input { name: "count" data_type: TYPE_INT32 dims: 1 }
        output [{ name: "number" data_type: TYPE_INT32 dims: 1 }, { name: "data" data_type: TYPE_UINT8 dims: -1 }]
        parameters { key: "colour" value { string_value: "red" } }
        instance_group { count: 1 kind: KIND_CPU }
    """,
    "echo": """
        input [
            { name: "text_input" data_type: TYPE_STRING dims: -1 },
            { name: "grid" data_type: TYPE_FP32 dims: [-1, -1, 2] optional: true }
        ]
        output { name: "text_output" data_type: TYPE_STRING dims: -1 }
        output { name: "seen" data_type: TYPE_STRING dims: 1 }
        instance_group { kind: KIND_CPU }
    """,
    "history": """
        max_batch_size: 4
        input [
            { name: "value" data_type: TYPE_INT32 dims: 1 },
            { name: "padding" data_type: TYPE_STRING dims: -1 optional: true }
        ]
        output { name: "history" data_type: TYPE_INT32 dims: -1 }
        instance_group { kind: KIND_CPU }
        sequence_batching {
            max_sequence_idle_microseconds: 600000000
            oldest { max_candidate_sequences: 4 }
            control_input [
                { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } },
                { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } }
            ]
        }
    """,
}


def write_all(folder: Path):
    for name, source in ("count", COUNT), ("echo", ECHO), ("history", HISTORY):
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1/model.py").write_text(source)
        (folder / name / "config.pbtxt").write_text(f'backend: "python" {_CONFIGS[name]}')
    (folder / "plain").mkdir()
    (folder / "plain/model.py").write_text(PLAIN)
    return folder


def log_lines(log: Path):
    return log.read_text().split() if log.exists() else []


@contextlib.contextmanager
def events_from(address, body):
    """The events of `count`, each read only when it is asked for."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("POST", "/v2/models/count/generate_stream", json.dumps(body))
        with connection.getresponse() as reply:
            assert (reply.status, reply.headers.get_content_type()) == (200, "text/event-stream")
            yield (json.loads(line.removeprefix(b"data: ")) for line in reply if line.strip())
