"""A Triton ensemble as a computation."""

from collections import Counter
from functools import partial

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.computations import document
from tensorpier_server.engine.computations.checking import rebatched, require_fit
from tensorpier_server.engine.computations.steps import Graph, with_rank
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.spec.config_tensors import Listed, Reshape
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec


def describe(declared: ModelConfig) -> document.Computation:
    config = declared.message
    if config is None or not config.ensemble_scheduling.step:
        raise Cause.BAD_REQUEST.error("config.pbtxt is of an ensemble, but has no step in ensemble_scheduling")
    uses = Counter(step.model_name for step in config.ensemble_scheduling.step)
    steps = [
        document.Step(
            dict(sorted(step.input_map.items())),
            dict(sorted(step.output_map.items())),
            step.model_name if uses[step.model_name] == 1 else "",
            model=step.model_name,
            version=step.model_version if step.model_version > 0 else "",
        )
        for step in config.ensemble_scheduling.step
    ]
    arguments = [
        document.Argument(spec.name, spec.element.name, list(spec.dims()), spec.optional)
        for spec in (_among_steps(listed, declared) for listed in declared.listing.inputs)
    ]
    return document.Computation(steps, {listed.name: listed.name for listed in declared.listing.outputs}, arguments)


def as_declared(graph: Graph, declared: ModelConfig) -> tuple[Graph, Signature]:
    """With the inputs and outputs that its config states, if the steps can make those."""
    inputs, outputs, batched = declared.listing.inputs, declared.listing.outputs, bool(declared.max_batch_size)
    on_entry, on_exit = {}, {}
    for name, _, dims, shape, _ in inputs:
        if shape is not None:
            on_entry[name] = partial(_reshaped, f"input {name!r}", None, Reshape(dims or (), shape, batched))
    for listed in outputs:
        name, spec = listed.name, _among_steps(listed, declared)
        label, kind = f"output {name!r}", rebatched(graph.kinds[name], spec)
        require_fit(label, kind, spec)
        reshape = None if listed.reshape is None else Reshape(listed.reshape, listed.dims or (), batched)
        if reshape is not None or kind is not graph.kinds[name]:
            on_exit[name] = partial(_reshaped, label, len(spec.dims()), reshape)
    signature = Signature(*({each.name: _for_clients(each, declared) for each in side} for side in (inputs, outputs)))
    return graph._replace(reshape_argument=on_entry, reshape_output=on_exit), signature


def _reshaped(label: str, rank: int | None, reshape: Reshape | None, array: Array) -> Array:
    array = with_rank(array, rank)
    return array if reshape is None else array.reshape(reshape.of(label, array.shape))


def _for_clients(listed: Listed, declared: ModelConfig) -> TensorSpec:
    if listed.element is None:
        raise Cause.BAD_REQUEST.error(f"config.pbtxt gives {listed.name!r} no data_type")
    shape = (FREE,) * bool(declared.max_batch_size) + (listed.dims or ())
    return TensorSpec(listed.name, listed.element, shape, listed.optional)


def _among_steps(listed: Listed, declared: ModelConfig) -> TensorSpec:
    return _for_clients(listed if listed.reshape is None else listed._replace(dims=listed.reshape), declared)
