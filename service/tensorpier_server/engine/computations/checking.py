"""Follows types and shapes through a computation, and refuses it at the first step that they do not fit."""

import asyncio
import dataclasses
import math
import operator
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.op_call import is_onnx
from tensorpier.protocol.tensors import Shape, element_count
from tensorpier_server.engine.computations import document
from tensorpier_server.engine.computations.computation import MAX_DEPTH, Computation
from tensorpier_server.engine.computations.shapes import UNTYPED, Kind, ShapeFinder
from tensorpier_server.engine.computations.steps import Graph, ModelStep, OnnxStep, OpStep, Step
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.ops.builtin import BuiltinOp
from tensorpier_server.registry.ops.calls import op_call
from tensorpier_server.registry.ops.catalogue import OpCatalogue
from tensorpier_server.registry.ops.onnx.served import OnnxOp
from tensorpier_server.registry.ops.served import RunJob
from tensorpier_server.spec.onnx_programs import Operand, ProgramQuery, every_node, is_small, values_read
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec
from tensorpier_server.spec.tensors import meta_tensor, result_too_large
from tensorpier_server.tenants.tenant import NOBODY, Tenant

_MAX_NESTED_STEPS = 4 * document.MAX_STEPS


class Lookups(NamedTuple):
    """What the check needs from the server: its ops and models, and a way to query a user op."""

    ops: OpCatalogue
    describe: Callable[[str, str], Awaitable[Model]]  # by name and version
    ask: RunJob
    max_result_bytes: int
    turns: asyncio.Lock  # one for all the checks of a principal
    tenant: Tenant = NOBODY.tenant  # whose rights the steps have


async def check(
    described: document.Computation, constants: Mapping[str, Kind], lookups: Lookups, is_ensemble: bool
) -> tuple[Graph, Signature]:
    """In an ensemble, a model's input may gain or lose a batch axis of one row, and any may be fed an optional one."""
    await _take_turn(lookups.turns)
    listed = document.ordered_steps(described, constants)
    arguments = {argument.name: _spec_of(argument) for argument in described.arguments}
    kinds = {name: Kind(spec.element.dtype, spec.shape) for name, spec in arguments.items()} | dict(constants)
    used = {*described.outputs.values(), *(value for step in listed for value in step.reads)}
    optional = {name for name, spec in arguments.items() if spec.optional}
    checker, steps = _Checker(lookups, kinds, used, optional, is_ensemble), []
    for step in listed:
        await _take_turn(lookups.turns)
        if not is_onnx(str(step.op)):
            await checker.infer_onnx_steps()
        try:
            steps.append(await checker.check(step))
        except OdlaError as error:
            raise document.in_step(step.name, error) from None
    await checker.infer_onnx_steps()
    for name, value in described.outputs.items():
        if value in optional:
            raise Cause.BAD_REQUEST.error(f"output {name!r} is the optional argument {value!r}")
    results = {name: kinds[value]._replace(constant=None) for name, value in described.outputs.items()}
    typed = {name: kind for name, kind in results.items() if not (is_ensemble and kind.dtype == UNTYPED)}
    _require_typed({described.outputs[name]: kind for name, kind in typed.items()})  # an ensemble states its own
    outputs = {name: TensorSpec(name, ElementType.of(kind.dtype), kind.shape) for name, kind in typed.items()}
    labels = {name: checker.labels[value] for name, value in described.outputs.items() if value in checker.labels}
    graph = Graph(_streams_last(steps), results, described.outputs, checker.all_steps, checker.depth, labels)
    return graph, Signature(arguments, outputs)


def _streams_last(steps: list[Step]) -> list[Step]:
    """Each step that streams, after all that need nothing of it, since the steps after it run for each response."""
    if not any(isinstance(step, ModelStep) and step.streams for step in steps):
        return steps
    depths: dict[str, int] = {}  # by value: how many streams it has come through
    places: list[tuple[int, bool]] = []
    for step in steps:
        depth = max((depths.get(value, 0) for value in step.reads), default=0)
        streams = isinstance(step, ModelStep) and step.streams
        if streams and (depth, True) in places:
            raise Cause.NOT_OFFERED.error(
                f"step {step.name!r} and another send many responses side by side; one must feed the other"
            )
        depths |= dict.fromkeys(step.makes, depth + streams)
        places.append((depth, streams))
    return [step for _, step in sorted(zip(places, steps, strict=True), key=operator.itemgetter(0))]


async def _take_turn(turns: asyncio.Lock) -> None:
    """However many computations a principal is creating, other requests wait for one step of one of them."""
    async with turns:
        await asyncio.sleep(0)


def _operand(kind: Kind) -> Operand:
    values = kind.constant if kind.constant is not None and is_small(kind.constant) else None
    return Operand(kind.dtype, kind.shape, values)


def _spec_of(argument: document.Argument) -> TensorSpec:
    label = f"argument {argument.name!r}"
    try:
        element = ElementType.named(argument.datatype)
    except OdlaError as unknown:
        raise unknown.cause.error(f"{label} has the {unknown}") from None
    shape = None if argument.shape is None else tuple(FREE if size is None else size for size in argument.shape)
    element_count(label, [1 if size == FREE else size for size in shape or ()])
    return TensorSpec(argument.name, element, shape, argument.optional)


class _Checker:
    def __init__(
        self, lookups: Lookups, kinds: dict[str, Kind], used: set[str], optional: set[str], is_ensemble: bool
    ) -> None:
        self.all_steps, self.depth = 0, 1
        self.labels: dict[str, Sequence[str]] = {}  # by value
        self._lookups = lookups
        self._kinds = kinds
        self._used = used
        self._optional = optional
        self._is_ensemble = is_ensemble
        self._shapes = ShapeFinder()
        self._uninferred: list[OnnxStep] = []

    async def check(self, step: document.Step) -> Step:
        if (step.op is None) == (step.model is None):
            raise Cause.BAD_REQUEST.error("it needs either an op or a model")
        checked = await (self._op(step) if step.model is None else self._model(step, step.model))
        self.all_steps += sum(1 for _ in every_node(checked.nodes)) if isinstance(checked, OnnxStep) else 1
        if self.all_steps > _MAX_NESTED_STEPS or self.depth > MAX_DEPTH:
            raise Cause.TOO_LARGE.error(
                f"computations may call one another {MAX_DEPTH} deep, with {_MAX_NESTED_STEPS} steps in all"
            )
        return checked

    async def infer_onnx_steps(self) -> None:
        """Consecutive ones are one job for a worker, as ONNX's inference can crash."""
        steps, self._uninferred = self._uninferred, []
        if not steps:
            return
        nodes, made = [node for step in steps for node in step.nodes], [name for step in steps for name in step.makes]
        inputs = {name: _operand(self._kinds[name]) for name in values_read(nodes)}
        results = await steps[0].ops.infer(ProgramQuery(nodes, inputs, made), self._lookups.ask)
        self._kinds.update((name, Kind(each.dtype, each.shape)) for name, each in zip(made, results, strict=True))

    async def _op(self, step: document.Step) -> OpStep | OnnxStep:
        if isinstance(step.inputs, dict) or isinstance(step.outputs, dict):
            raise Cause.BAD_REQUEST.error("an op's inputs and outputs are lists of values")
        if optional := self._optional.intersection(step.inputs):
            raise Cause.BAD_REQUEST.error(f"only a model can take the optional argument {min(optional)!r}")
        _require_typed({name: self._kinds[name] for name in step.inputs if name in self._kinds})
        call = op_call(str(step.op), bytes(step.params), step.param_struct)
        op = await self._lookups.ops.resolve_for(self._lookups.tenant, call)
        if isinstance(op, OnnxOp):
            nodes = op.nodes(call, step.inputs, step.outputs, step.name)
            self._uninferred.append(OnnxStep(step.name, op.shared, nodes, tuple(step.inputs), tuple(step.outputs)))
            return self._uninferred[-1]
        kinds, ask = [self._kinds[name] for name in step.inputs], self._lookups.ask
        dtypes, shapes, params = await op.dtype([kind.dtype for kind in kinds], call, ask), None, None
        if len(dtypes) != len(step.outputs):
            raise Cause.BAD_REQUEST.error(
                f"{op.name} has {len(dtypes)} results here, but {len(step.outputs)} are named"
            )
        if isinstance(op, BuiltinOp):
            params = op.op.parse_params(call.params, call.struct)
            shapes = self._shapes.results(op.op, params, call.params, kinds)
        elif all(kind.is_definite for kind in kinds):
            shapes = await op.reshape([kind.shape or () for kind in kinds], call, ask)
            if len(shapes) != len(dtypes):
                raise Cause.LIBRARY_FAILED.error(f"reshape and dtype of {op.name} disagree on the number of results")
        made = [Kind(dtype, None if shapes is None else shapes[at]) for at, dtype in enumerate(dtypes)]
        size = sum(math.prod(kind.shape or ()) * kind.dtype.itemsize for kind in made if kind.is_definite)
        if size > self._lookups.max_result_bytes:
            raise result_too_large(str(size), self._lookups.max_result_bytes)
        self._kinds.update(zip(step.outputs, made, strict=True))
        changed = tuple(position for position in range(len(step.inputs)) if position in op.modified)
        # An array among the constants is copied for each write.
        if any(kinds[at].constant is None and step.inputs.count(step.inputs[at]) > 1 for at in changed):
            raise Cause.BAD_REQUEST.error("a tensor that the op changes cannot also be another of its inputs")
        return OpStep(step.name, op, call, tuple(step.inputs), tuple(step.outputs), changed, params)

    async def _model(self, step: document.Step, name: str) -> ModelStep:
        if not (isinstance(step.inputs, dict) and isinstance(step.outputs, dict)):
            raise Cause.BAD_REQUEST.error("a model's inputs and outputs are objects that give a value for each name")
        if step.params or step.param_struct is not None:
            raise Cause.BAD_REQUEST.error("a model takes no params")
        model, label = await self._lookups.describe(name, str(step.version)), f"model {quoted(name)}"
        written, writes = set[str](), model.sequences is not None
        if model.decoupled and not self._is_ensemble:
            raise Cause.NOT_OFFERED.error(f"{label} sends many responses, which only an ensemble's step may")
        if isinstance(model, Computation):
            written, writes = model.graph.changed, any(inner.writes for inner in model.graph.steps)
            self.all_steps += model.graph.all_steps
            self.depth = max(self.depth, model.graph.depth + 1)
        signature, ranks, samples, rows = model.client_signature, {}, [], set[int]()
        for input_name, value in step.inputs.items():
            kind, spec = self._kinds[value], signature.inputs.get(input_name)
            if spec is not None and value in self._optional and not (spec.optional or self._is_ensemble):
                raise Cause.BAD_REQUEST.error(f"{label} needs {input_name!r}, but argument {value!r} is optional")
            if self._is_ensemble and spec is not None and (fitted := rebatched(kind, spec)) is not kind:
                kind, ranks[input_name] = fitted, len(fitted.shape or ())
            if spec is not None:
                require_fit(f"input {input_name!r} of {label}", kind, spec)
            samples.append((input_name, meta_tensor((), kind.dtype if spec is None else spec.element.dtype)))
            rows.add(kind.shape[0] if kind.shape else FREE)
        by_names = {name: spec._replace(shape=None) for name, spec in signature.inputs.items()}
        dataclasses.replace(signature, inputs=by_names).check_inputs(label, samples)
        signature.check_outputs(label, list(step.outputs))
        for output_name, value in step.outputs.items():
            if (spec := signature.outputs.get(output_name)) is None:
                self._kinds[value] = Kind(UNTYPED, None)
                continue
            if value in self._used and (spec.sequence or spec.optional):
                raise Cause.NOT_OFFERED.error(f"output {output_name!r} of {label} is not a plain tensor")
            shape = spec.shape
            if shape and shape[0] == FREE and model.target.max_batch_size and len(rows) == 1:
                shape = (*rows, *shape[1:])
            self._kinds[value] = Kind(spec.element.dtype, shape)
            if output_name in model.labels:
                self.labels[value] = model.labels[output_name]
        changed = tuple(position for position, input_name in enumerate(step.inputs) if input_name in written)
        version = str(step.version)
        stateful = model.graph.stateful if isinstance(model, Computation) else frozenset([model.name] * writes)
        return ModelStep(
            step.name,
            name,
            version,
            step.inputs,
            step.outputs,
            ranks,
            changed,
            writes,
            model.decoupled,
            signature,
            stateful,
        )


def _require_typed(kinds: Mapping[str, Kind]) -> None:
    for value, kind in kinds.items():
        if kind.dtype == UNTYPED:
            raise Cause.BAD_DTYPE.error(f"the type of {value!r} must be known; list it in the config of its model")


def require_fit(label: str, kind: Kind, spec: TensorSpec) -> None:
    if kind.dtype not in (spec.element.dtype, UNTYPED):
        raise Cause.BAD_DTYPE.error(f"{label} must be {spec.element.name}, but is {ElementType.of(kind.dtype).name}")
    if kind.shape is not None and spec.shape is not None and not may_match(kind.shape, spec.shape):
        raise Cause.BAD_SHAPE.error(
            f"{label} must have shape {list(spec.shape)} (-1 is any size), but has {list(kind.shape)}"
        )


def rebatched(kind: Kind, spec: TensorSpec) -> Kind:
    """With or without a first axis of one row, if only that makes it fit. Otherwise as it is."""
    if kind.shape is None or spec.shape is None:
        return kind
    choices = [(1, *kind.shape), *([kind.shape[1:]] if kind.shape[:1] in ((1,), (FREE,)) else [])]
    return next((Kind(kind.dtype, shape) for shape in choices if may_match(shape, spec.shape)), kind)


def may_match(shape: Shape | None, other: Shape | None) -> bool:
    has, due = shape or (), other or ()
    return len(has) == len(due) and all(FREE in sizes or len(set(sizes)) == 1 for sizes in zip(has, due, strict=True))
