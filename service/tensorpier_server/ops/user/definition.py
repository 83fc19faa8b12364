"""A plug-in's three functions as an op, held to what its `reshape` and `dtype` promised."""

import inspect
import operator
import traceback
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.plugin_sources import import_source, name_of
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.operands import FIXED_WIDTH, DType, Input, Output
from tensorpier_server.ops.param_types import Int32
from tensorpier_server.ops.params import NoParams
from tensorpier_server.ops.run_context import new_output
from tensorpier_server.ops.user.params import layout_of

_FUNCTIONS = ("process", "reshape", "dtype")
_MOST_INPUTS = 64


class UserOp(Op):
    def parse_params(self, named: Any, struct: bytes | None = None) -> object:
        # The vendor's block is a union, so it is as long as the longest of all the sub-ops' params.
        return super().parse_params(named, struct and struct[: self.definition.layout.struct_size])


def load_user_op(source: str, code: bytes | None = None) -> Op:
    """Raises only DL_ERROR, with the reason."""
    try:
        plugin = import_source(source, code)
        return UserOp(_Plugin(name_of(source), plugin() if isinstance(plugin, type) else plugin))
    except (Exception, SystemExit) as failure:
        frames = [frame for frame in traceback.extract_tb(failure.__traceback__) if frame.name == "<module>"]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise Cause.LIBRARY_FAILED.error(f"{type(failure).__name__}: {failure}{place}") from None


class _Plugin(OpDefinition[Any]):
    inputs = (Input("input", FIXED_WIDTH, "As the plug-in defines.", repeats=range(_MOST_INPUTS + 1)),)
    outputs = (Output("output", "As the plug-in defines.", repeated=True),)

    def __init__(self, name: str, plugin: Any) -> None:
        if missing := [function for function in _FUNCTIONS if not callable(getattr(plugin, function, None))]:
            raise TypeError(f"it has no function {' or '.join(missing)}")
        self.name = name
        self.sub_op = getattr(plugin, "SUB_OP", None)
        if self.sub_op is not None and (not isinstance(self.sub_op, int) or Int32("").convert(self.sub_op) is None):
            raise TypeError(f"SUB_OP must be an int32, but is {self.sub_op!r}")
        self.summary = (inspect.getdoc(plugin) or "A user op.").partition("\n\n")[0].replace("\n", " ")
        self._plugin = plugin
        self._params = getattr(plugin, "Params", NoParams)
        self.layout = layout_of(self._params, self.sub_op)

    def reshape(self, shapes: Sequence[Shape], params: Any) -> list[Shape]:
        return [tuple(map(operator.index, shape)) for shape in self._call("reshape", shapes, params)]

    def dtype(self, dtypes: Sequence[DType], params: Any) -> list[DType]:
        return [ElementType.of(np.dtype(dtype)).dtype for dtype in self._call("dtype", dtypes, params)]

    def compute(self, inputs: Sequence[Array], params: Any) -> list[Array]:
        bounds = self.reshape([array.shape for array in inputs], params)
        dtypes = self.dtype([array.dtype for array in inputs], params)
        # Copies, since the plug-in may keep them, and their memory goes on to hold other callers' tensors.
        results = self._call("process", [array.copy() for array in inputs], params)
        if not len(results) == len(bounds) == len(dtypes):
            raise _broken(f"process, reshape and dtype gave {len(results)}, {len(bounds)} and {len(dtypes)} outputs")
        return list(map(_checked_copy, results, bounds, dtypes))

    def _call(self, function: str, arguments: Sequence[object], params: Any) -> Sequence[Any]:
        try:
            own_params = self._params(**{each.name: getattr(params, each.name) for each in fields(self._params)})
            answer = getattr(self._plugin, function)(list(arguments), own_params)
        except ValueError as refusal:
            raise (Cause.BAD_SHAPE if function == "reshape" else Cause.BAD_REQUEST).error(str(refusal)) from None
        except SystemExit as leaving:
            raise _broken(f"{function} called sys.exit({leaving.code!r})") from None
        except Exception as failure:
            if function == "dtype" and isinstance(failure, TypeError):
                raise Cause.BAD_DTYPE.error(str(failure)) from None
            raise to_client_error(failure) from None
        if not isinstance(answer, list | tuple):
            raise _broken(f"{function} must return a list, but gave a {type(answer).__name__}")
        return answer


def _checked_copy(result: object, bound: Shape, dtype: DType) -> Array:
    """A copy, since the plug-in may have returned an array that it keeps."""
    array = np.asarray(result)
    if array.dtype != dtype:
        raise _broken(f"process gave {array.dtype} where dtype promised {dtype}")
    if array.ndim != len(bound) or any(map(operator.gt, array.shape, bound)):
        raise _broken(f"process gave shape {list(array.shape)} where reshape promised at most {list(bound)}")
    output = new_output(array.shape, dtype)
    output[...] = array
    return output


def _broken(what: str) -> OdlaError:
    return Cause.INTERNAL.error(f"the plug-in's {what}")
