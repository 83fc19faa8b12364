"""From an op's params to the nodes of a program. Nothing that passes can name a file, a function or a domain."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx
from msgspec import Struct

from tensorpier.protocol.arrays import to_array
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array, element_count
from tensorpier_server.ops.param_types import shown
from tensorpier_server.registry.ops.onnx import schemas
from tensorpier_server.spec.onnx_programs import Body, Node, Operand
from tensorpier_server.spec.signature import FREE

_MOST_TENSORS = 1024
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_ELEMENT_TYPES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
_Option = onnx.defs.OpSchema.FormalParameterOption


class _Argument(Struct, forbid_unknown_fields=True):
    name: str
    datatype: str
    shape: list[int | None] | None = None


class _Step(Struct, forbid_unknown_fields=True):
    op: str
    inputs: list[str | None]
    outputs: list[str]
    params: dict[str, Any] = {}
    name: str = ""


class _Body(Struct, forbid_unknown_fields=True):
    steps: list[_Step]
    outputs: list[str]
    arguments: list[str | _Argument] = []


class _Form(NamedTuple):
    """What a call of one version of an operator must look like. Reading it from ONNX's schema is slow."""

    inputs: list[tuple[str, bool]]  # each one's name, and whether it may be left out
    input_counts: range
    output_counts: range
    attributes: dict[str, str]  # with their types
    required: frozenset[str]


@cache
def _form(op: str, opset: int) -> _Form:
    version: Any = schemas.version_at(op, opset)
    return _Form(
        [(each.name, each.option == _Option.Optional) for each in version.inputs],
        range(version.min_input, min(version.max_input, _MOST_TENSORS) + 1),
        range(max(version.min_output, 1), min(version.max_output, _MOST_TENSORS) + 1),
        {name: each.type.name for name, each in version.attributes.items()},
        frozenset(name for name, each in version.attributes.items() if each.required),
    )


def parse(
    op: str, params: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str] | None = None, step: str = ""
) -> tuple[list[Node], tuple[str, ...]]:
    """The nodes of one call, and its outputs, which get names here unless they are given."""
    return _Parser(step).call(op, params, inputs, outputs, step, {}, None)


class _Parser:
    def __init__(self, step: str) -> None:
        # No client can write these names, so those in a body never clash with others.
        self._names = (f"{step}\t{number}" for number in itertools.count())

    def call(
        self,
        op: str,
        params: Mapping[str, Any],
        inputs: Sequence[str],
        outputs: Sequence[str] | None,
        step: str,
        scope: Mapping[str, str],
        outer_opset: int | None,
    ) -> tuple[list[Node], tuple[str, ...]]:
        params, domain = dict(params), schemas.domain_of(op)
        try:
            usual = outer_opset if outer_opset and not domain else schemas.default_opset(op)
            opset = _within("opset", params.pop("opset", usual), schemas.opsets_of(domain))
            if op == schemas.GRAPH:
                return self._inlined(params, inputs, outputs, step, opset)
            if outer_opset and opset != usual:
                raise Cause.BAD_REQUEST.error("a step of a body has the opset of the op around it")
            form, count = _form(op, opset), params.pop("outputs", None)
            inputs = _with_gaps(inputs, params.pop("absent", []), form)
            attributes = self._attributes(params, form, step, scope, opset)
            if count is None:
                count = len(outputs) if outputs is not None else _usual_count(op, attributes, form)
            outputs = _named(_within("outputs", count, form.output_counts), outputs)
        except OdlaError as error:
            raise error.cause.error(f"onnx.{op}: {error}") from None
        return [Node(step, op, domain, opset, inputs, outputs, attributes)], outputs

    def _attributes(
        self, params: Mapping[str, Any], form: _Form, step: str, scope: Mapping[str, str], opset: int
    ) -> dict[str, Any]:
        attributes = {}
        for name, value in params.items():
            if (kind := form.attributes.get(name)) is None:
                known = ", ".join([*form.attributes, "opset", "outputs"])
                raise Cause.BAD_REQUEST.error(f"unknown param {quoted(name)}; the params are {known}")
            if value is not None:
                is_body = kind == "GRAPH"
                attributes[name] = self._body(value, step, scope, opset) if is_body else _attribute(name, kind, value)
        if missing := form.required - attributes.keys():
            raise Cause.BAD_REQUEST.error(f"required params are missing: {', '.join(sorted(missing))}")
        return attributes

    def _inlined(
        self, params: dict[str, Any], inputs: Sequence[str], outputs: Sequence[str] | None, step: str, opset: int
    ) -> tuple[list[Node], tuple[str, ...]]:
        if params.keys() != {"body"}:
            raise Cause.BAD_REQUEST.error("it needs the param body, and takes no other but opset")
        body = _decoded(params["body"])
        names = [each for each in body.arguments if isinstance(each, str)]
        if not len(set(names)) == len(body.arguments) == len(inputs):
            raise Cause.BAD_REQUEST.error(f"the body's arguments must be a name for each of the {len(inputs)} inputs")
        outputs = _named(len(body.outputs), outputs)
        return self._steps(body, dict(zip(names, inputs, strict=True)), outputs, step, opset), outputs

    def _body(self, value: object, step: str, scope: Mapping[str, str], opset: int) -> Body:
        body, arguments, scope = _decoded(value), {}, dict(scope)
        for each in body.arguments:
            if isinstance(each, str):
                raise Cause.BAD_REQUEST.error(f"argument {quoted(each)} must be an object with a name and a datatype")
            shape = None if each.shape is None else tuple(FREE if size is None else size for size in each.shape)
            element_count(f"argument {quoted(each.name)}", [1 if size == FREE else size for size in shape or ()])
            scope[each.name] = name = next(self._names)
            arguments[name] = Operand(ElementType.named(each.datatype).dtype, shape)
        outputs = [next(self._names) for _ in body.outputs]
        return Body(arguments, self._steps(body, scope, outputs, step, opset), outputs)

    def _steps(self, body: _Body, scope: dict[str, str], outputs: Sequence[str], outer: str, opset: int) -> list[Node]:
        def known(value: str | None) -> str:
            if value and value not in scope:
                raise Cause.BAD_REQUEST.error(f"the value {quoted(value)} is no argument or result of an earlier step")
            return scope[value] if value else ""

        nodes, returned = list[Node](), dict(zip(body.outputs, outputs, strict=True))
        for number, step in enumerate(body.steps, 1):
            label = step.name[:256] or f"{step.op[:128]}#{number}"
            try:
                op, inputs = schemas.find(step.op), list(map(known, step.inputs))
                made = [returned.pop(value, "") or next(self._names) for value in step.outputs]
                nodes += self.call(op, step.params, inputs, made, f"{outer}/{label}" if outer else label, scope, opset)[
                    0
                ]
                for value, name in zip(step.outputs, made, strict=True):
                    if scope.setdefault(value, name) != name:
                        raise Cause.BAD_REQUEST.error(f"the value {quoted(value)} is defined twice")
            except OdlaError as error:
                raise error.cause.error(f"step {label!r}: {error}") from None
        # A graph makes each of its outputs. ONNX Runtime could not interrupt a loop without nodes either.
        for value, name in zip(body.outputs, outputs, strict=True):
            if (source := known(value)) != name:
                nodes.append(Node(outer, "Identity", "", opset, (source,), (name,), {}))
        return nodes


def _decoded(value: object) -> _Body:
    try:
        body = msgspec.convert(value, _Body)
    except msgspec.ValidationError as failure:
        raise Cause.BAD_REQUEST.error(f"a body is malformed: {str(failure)[:300]}") from None
    if not all(body.outputs) or not 0 < len(body.outputs) <= _MOST_TENSORS:
        raise Cause.BAD_REQUEST.error(f"a body needs 1 to {_MOST_TENSORS} outputs, each the name of a value")
    return body


def _named(count: int, outputs: Sequence[str] | None) -> tuple[str, ...]:
    if outputs is not None and len(outputs) != count:
        raise Cause.BAD_REQUEST.error(f"it has {count} results here, but {len(outputs)} are named")
    return tuple(outputs or (f"output{position}" for position in range(count)))


def _usual_count(op: str, attributes: Mapping[str, Any], form: _Form) -> int:
    if body := attributes.get("body") or attributes.get("then_branch"):
        return len(body.outputs) - (op == "Loop")  # whose first is its condition
    return int(attributes.get("num_outputs", form.output_counts[0]))


def _within(name: str, value: object, allowed: range) -> int:
    if (number := _attribute(name, "INT", value)) not in allowed:
        raise Cause.BAD_REQUEST.error(f"param {name} must be {_span(allowed)}, but {number} came")
    return int(number)


def _span(allowed: range) -> str:
    return str(allowed[0]) if len(allowed) == 1 else f"{allowed[0]} to {allowed[-1]}"


def _with_gaps(given: Sequence[str], absent: object, form: _Form) -> tuple[str, ...]:
    inputs = list(given)
    for position in sorted(set(_attribute("absent", "INTS", absent))) if absent else ():
        if not 0 <= position <= len(inputs):
            raise Cause.BAD_REQUEST.error(f"param absent has the position {position}, which is not among the inputs")
        inputs.insert(position, "")
    inputs += [""] * sum(optional for _, optional in form.inputs[len(inputs) : form.input_counts[0]])
    if len(inputs) not in form.input_counts:
        names = ", ".join(name for name, _ in form.inputs)
        raise Cause.BAD_REQUEST.error(f"takes {_span(form.input_counts)} inputs ({names}), but {len(inputs)} came")
    for position, value in enumerate(inputs):
        name, optional = form.inputs[min(position, len(form.inputs) - 1)]
        if not value and not optional:
            raise Cause.BAD_REQUEST.error(f"input {name} cannot be left out")
    while len(inputs) > form.input_counts[0] and not inputs[-1]:
        inputs.pop()
    return tuple(inputs)


def _attribute(name: str, kind: str, value: Any) -> Any:
    if kind != "TENSOR" and kind.removesuffix("S") not in _SCALARS:
        raise Cause.NOT_OFFERED.error(f"param {name} is a {kind.lower()}, which no op takes")
    try:
        if kind == "TENSOR":
            return _tensor(f"param {name}", value)
        if isinstance(value, dict):  # as the SDK sends numpy's values
            value = value["data"]
        if kind.endswith("S"):
            return [_SCALARS[kind[:-1]](each) for each in (value if isinstance(value, list) else [value])]
        if kind == "INT" and name in _ELEMENT_TYPES and isinstance(value, str):
            return int(onnx.helper.np_dtype_to_tensor_dtype(_dtype_named(value)))
        return _SCALARS[kind](value)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise Cause.BAD_REQUEST.error(f"param {name} must be of type {kind.lower()}, but {shown(value)} came") from None


def _dtype_named(name: str) -> np.dtype[Any]:
    return next((each.dtype for each in ElementType if each.dtype.name == name), None) or ElementType.named(name).dtype


def _tensor(label: str, value: Any) -> Array:
    """As in ONNX's own attributes, bare numbers are INT64 or FP32."""
    typed = value if isinstance(value, dict) else {"data": value}
    element = ElementType.named(_string(typed["datatype"])) if typed is value else None
    if unknown := typed.keys() - {"datatype", "shape", "data"}:
        raise Cause.BAD_REQUEST.error(f"{label} has the unknown field {quoted(min(unknown))}")
    items = np.array(typed["data"], np.object_)
    flat = [float(x) if x in _NON_FINITE and element is not ElementType.BYTES else x for x in items.ravel().tolist()]
    if element is None and any(isinstance(each, float) for each in flat):
        element = ElementType.FP32
    array = to_array(label, flat, element).reshape(typed.get("shape", items.shape))
    element_count(label, array.shape)
    return array


def _integer(value: object) -> int:
    if not isinstance(value, int) or not -(2**63) <= value < 2**63:
        raise TypeError
    return int(value)


def _float(value: Any) -> float:
    if not isinstance(value, int | float) and value not in _NON_FINITE:
        raise TypeError
    return float(value)


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


_SCALARS: dict[str, Callable[[Any], Any]] = {"INT": _integer, "FLOAT": _float, "STRING": _string}
