"""The `precision` option: a model's 16-bit form, whose inputs and outputs keep their types.

FP16 is the work of ONNX Runtime's converter. That holds the GIL over every weight, so it runs as a program of its own,
which is this module, and its result is cached. There is no converter for BF16, so products are wrapped in casts.
"""

import hashlib
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnx import TensorProto, external_data_helper, helper

from tensorpier_server.backends.onnx import editing
from tensorpier_server.backends.onnx.source import ModelSource
from tensorpier_server.common.memory_files import create_memory_file
from tensorpier_server.common.process_tuning import end_with_parent
from tensorpier_server.spec import onnx_outline
from tensorpier_server.spec.device import Device

_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
# The first opset in which each takes BF16.
_BF16_PRODUCTS = {"MatMul": 13, "Gemm": 13, "Conv": 22, "ConvTranspose": 22}
_MODEL, _WEIGHTS = "model.onnx", "weights"
_CONVERSION_SECONDS = 600


class NotConverted(Exception):
    """The model has no 16-bit form here. The message says why."""


def converted(source: ModelSource, precision: str, device: Device) -> ModelSource:
    if not device.is_accelerator and not cpu_has_kernels(precision):
        raise NotConverted(f"ONNX Runtime has no {precision.upper()} matrix kernels for this CPU")
    if precision == "bf16":
        return source._replace(edits=(*source.edits, _cast_products_to_bf16))
    owner = tempfile.TemporaryDirectory(prefix="tensorpier-fp16-") if device.cache is None else None
    folder = Path(owner.name if owner else str(device.cache), "onnx-fp16", _digest(source.file.original))
    # The libraries' releases count too, since they decide the result.
    entry = folder / _digest(source.file.stamp, onnxruntime.__version__, onnx.__version__)
    if not (entry / _MODEL).exists():
        _convert_into(entry, source.file.path)
    outline = onnx_outline.read_outline(entry / _MODEL)
    file = source.file._replace(path=entry / _MODEL, size=sum(each.stat().st_size for each in entry.iterdir()))
    return ModelSource.of(file, outline)._replace(
        overrides=source.overrides, op_libraries=source.op_libraries, owner=owner
    )


def widened_bytes(outline: onnx.ModelProto, device: Device) -> int:
    """What a model gains as it loads: on a CPU without FP16 kernels, ONNX Runtime turns such weights into FP32."""
    halves = [each for each in onnx_outline.tensors_in(outline) if each.data_type == TensorProto.FLOAT16]
    if not halves or device.is_accelerator or cpu_has_kernels("fp16"):
        return 0
    return 2 * sum(math.prod(each.dims) for each in halves)


def cpu_has_kernels(precision: str) -> bool:
    """Without them ONNX Runtime either refuses a product, or casts its operands back to FP32 in every run."""
    x, y = (helper.make_tensor_value_info(name, _TYPES[precision], [2, 2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "product", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with os.fdopen(create_memory_file("optimized"), "rb") as file:
        options.optimized_model_filepath = f"/proc/self/fd/{file.fileno()}"
        try:
            onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            return False
        return all(node.op_type != "Cast" for node in onnx.load_from_string(file.read()).graph.node)


def _cast_products_to_bf16(model: onnx.ModelProto) -> None:
    """Those with FP32 weights. ONNX Runtime folds the weights' casts as it loads."""
    editing.inline_functions(model)
    weights = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
    opset, writer = editing.opset_of(model), editing.NodeWriter()
    for node in editing.in_order(model.graph):
        if node.domain or _BF16_PRODUCTS.get(node.op_type, opset + 1) > opset or weights.isdisjoint(node.input):
            writer.nodes.append(node)
            continue
        node.input[:] = [name and writer.add("Cast", name, to=TensorProto.BFLOAT16) for name in node.input]
        result, node.output[0] = node.output[0], writer.new_name()
        writer.nodes += [node, helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT)]
    if len(writer.nodes) == len(model.graph.node):
        raise NotConverted("it has no product that can take BF16, which needs opset 13, or 22 for convolutions")
    writer.replace_nodes(model.graph)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _convert_into(entry: Path, model: Path) -> None:
    """The entry appears whole or not at all, and replaces those of the model's earlier contents."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent.parent, prefix=".", ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(model), scratch]
        ended = subprocess.run(command, capture_output=True, timeout=_CONVERSION_SECONDS, check=False)
        if ended.returncode:
            last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise NotConverted(f"the converter ended with status {ended.returncode}: {last_words}")
        for stale in set(entry.parent.iterdir()) - {entry}:
            shutil.rmtree(stale, ignore_errors=True)
        try:
            Path(scratch).rename(entry)
        except OSError:  # another device's worker was first
            if not (entry / _MODEL).exists():
                raise


def _convert_to_fp16(path: Path, folder: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # External weights come in last: inference serialises the model, which must then be under 2 GiB.
    model = onnx.load(path, "protobuf", load_external_data=False)
    editing.inline_functions(model)
    model = onnx.shape_inference.infer_shapes(model)
    external_data_helper.load_external_data_for_model(model, str(path.parent))
    # A weight that is also listed as an input would be taken for one, and given a cast from FP32.
    weights = {tensor.name for tensor in model.graph.initializer}
    kept = [value.name for value in (*model.graph.input, *model.graph.output) if value.name not in weights]
    model = convert_float_to_float16(model, keep_io_types=kept, disable_shape_infer=True)
    onnx.save(model, folder / _MODEL, save_as_external_data=True, location=_WEIGHTS, size_threshold=2**16)


if __name__ == "__main__":
    end_with_parent(int(sys.argv[1]))
    os.nice(10)
    _convert_to_fp16(Path(sys.argv[2]), Path(sys.argv[3]))
