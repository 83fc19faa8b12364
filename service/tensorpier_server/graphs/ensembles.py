"""A Triton ensemble as a computation."""

from collections import Counter

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause
from tensorpier_server.graphs import document
from tensorpier_server.graphs.checking import rebatched, require_fit
from tensorpier_server.graphs.steps import Graph
from tensorpier_server.models.config_tensors import element_of
from tensorpier_server.models.model_config import Declared
from tensorpier_server.models.signature import FREE, Signature, TensorSpec


def describe(declared: Declared) -> document.Computation:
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
        document.Argument(spec.name, spec.element.name, list(spec.dims()), tensor.optional)
        for tensor in config.input
        for spec in [_spec_of(tensor, declared)]
    ]
    return document.Computation(steps, {tensor.name: tensor.name for tensor in config.output}, arguments)


def as_declared(graph: Graph, signature: Signature, declared: Declared) -> tuple[Graph, Signature]:
    """With the outputs that its config states, if the steps can make those."""
    assert declared.message is not None
    outputs, ranks = {tensor.name: _spec_of(tensor, declared) for tensor in declared.message.output}, {}
    for name, spec in outputs.items():
        if (kind := rebatched(graph.kinds[name], spec)) is not graph.kinds[name]:
            ranks[name] = len(spec.dims())
        require_fit(f"output {name!r}", kind, spec)
    return graph._replace(ranks=ranks), Signature(signature.inputs, outputs)


def _spec_of(tensor: inference_pb.ModelInput | inference_pb.ModelOutput, declared: Declared) -> TensorSpec:
    if (element := element_of(tensor.data_type)) is None:
        raise Cause.BAD_REQUEST.error(f"config.pbtxt gives {tensor.name!r} no data_type")
    return TensorSpec(tensor.name, element, (*[FREE] * bool(declared.max_rows), *tensor.dims))
