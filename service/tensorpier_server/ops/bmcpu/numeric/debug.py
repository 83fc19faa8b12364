"""The tap that the vendor's compiler puts on a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.data_types import DataType
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import ANY_TYPE, DType, Input, Output
from tensorpier_server.ops.param_types import Choice, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class DebugParams:
    tensor_id: Annotated[int, Int32("Ignored: a label for the tensor.", offset=0)] = 0
    tensor_dtype: Annotated[
        int | None, Choice("Ignored: a label for its datatype.", offset=4, among=DataType, unlisted=True)
    ] = None
    from_layer_id: Annotated[int, Int32("Ignored: a label for the layer that made it.", offset=8)] = -1
    from_layer_type: Annotated[int, Int32("Ignored: a label for that layer's type.", offset=12)] = 0


class Debug(OpDefinition[DebugParams]):
    name = "debug"
    number = 88888
    summary = "Copies a tensor bit for bit, as ONNX Identity does."
    inputs = (Input("x", ANY_TYPE, "Any datatype and shape."),)
    outputs = (Output("output", "The datatype, shape and contents of x."),)
    layout = ParamLayout(DebugParams, struct_size=16, zero_extends=True)
    differences = (
        "No file is ever written; the vendor's library also dumps the tensor into its working directory.",
        "UINT16, UINT32 and BF16 are copied whole; the vendor's library copies one byte for each element.",
        "The dtype query gives the datatype of x; that of the vendor's library fails.",
    )

    def reshape(self, shapes: Sequence[Shape], params: DebugParams) -> list[Shape]:
        return [shapes[0]]

    def dtype(self, dtypes: Sequence[DType], params: DebugParams) -> list[DType]:
        return [dtypes[0]]

    def compute(self, inputs: Sequence[Array], params: DebugParams) -> list[Array]:
        output = new_output(inputs[0].shape, inputs[0].dtype)
        x, copy = inputs[0].ravel(), output.ravel()
        spread(x.size, 0.05 * x.itemsize, lambda first, last: np.copyto(copy[first:last], x[first:last]))
        return [output]
