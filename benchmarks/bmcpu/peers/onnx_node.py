import numpy as np
import onnxruntime
from onnx import helper


def node_call(op_type, inputs, output_types=(np.float32,), opset=19, **attributes):
    """A call that runs one ONNX node on these inputs. An input of None is left out."""
    names = ["" if array is None else f"input{position}" for position, array in enumerate(inputs)]
    feeds = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    outputs = {f"output{position}": np.dtype(dtype) for position, dtype in enumerate(output_types)}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, list(outputs), **attributes)],
        op_type,
        [_value_info(name, array.dtype) for name, array in feeds.items()],
        [_value_info(name, dtype) for name, dtype in outputs.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: session.run(None, feeds)


def _value_info(name, dtype):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
