"""Writes Python models in Triton's layout."""

import textwrap

import numpy as np

_HEAD = """\
import asyncio, json, os, subprocess, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def x_of(request):
    return pb_utils.get_input_tensor_by_name(request, "x").as_numpy()

def reply(y, **others):
    tensors = {"y": np.asarray(y, np.float32), **others}
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, each) for name, each in tensors.items()])

def note(value):
    return pb_utils.InferenceResponse([pb_utils.Tensor("note", np.array([json.dumps(value)], object))])

def call(model, x, **options):
    return pb_utils.InferenceRequest(
        model_name=model, requested_output_names=["y"], inputs=[pb_utils.Tensor("x", x)], **options
    )

def y_of(response):
    return pb_utils.get_output_tensor_by_name(response, "y").as_numpy()

class TritonPythonModel:
"""
TENSORS = """
input [{name: "x" data_type: TYPE_FP32 dims: [-1]}]
output [{name: "y" data_type: TYPE_FP32 dims: [-1]}, {name: "note" data_type: TYPE_STRING dims: [-1]}]
"""
BATCHED = TENSORS + "max_batch_size: 64 dynamic_batching {}\n"
DECOUPLED = TENSORS + "model_transaction_policy {decoupled: true}\n"
ON_DEVICE = "instance_group [{kind: KIND_GPU}]\n"
DOUBLES = """
def execute(self, requests):
    return [reply(2 * x_of(request)) for request in requests]
"""


def write(folder, name, methods, config=TENSORS, version=1, **files):
    """`files` go beside model.py, with `_` for the dot in their names."""
    home = folder / name / str(version)
    home.mkdir(parents=True, exist_ok=True)
    (home / "model.py").write_text(_HEAD + textwrap.indent(textwrap.dedent(methods), "    "))
    if config is not None:
        (home.parent / "config.pbtxt").write_text(config)
    for file, text in files.items():
        (home / ".".join(file.rsplit("_", 1))).write_text(text)
    return home


def flat(*values):
    return {"x": np.array(values, np.float32)}


def row(*values):
    return {"x": np.array([values], np.float32)}
