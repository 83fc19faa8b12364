"""Loads a TorchScript model. Its file has no types or shapes, so they come from its config, or else from its trace."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.backends.torch.script import outputs, reading
from tensorpier_server.backends.torch.script.inputs import Arguments
from tensorpier_server.backends.torch.script.runner import ScriptRunner
from tensorpier_server.devices.torch_types import FROM_TORCH
from tensorpier_server.spec.backends import TORCHSCRIPT
from tensorpier_server.spec.config_tensors import Listed, Listing
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.runners import Runner, time_limit
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec

_TRIAL_SECONDS = 60.0
_TRIAL_SIZE = 2  # of a free axis; one of size 1 might be squeezed away

log = logging.getLogger(__name__)


def load(path: Path, options: ModelOptions, device: Device) -> tuple[Runner, Description]:
    listing, torch_device = options.listing, device.torch_device or "cpu"
    if not device.on_torch:
        torch.set_num_threads(device.threads)
    examples = {} if listing.inputs else reading.traced_examples(path)
    module = reading.read_module(path, torch.device(torch_device))
    schema = module.forward.schema
    traced = [
        Listed(schema.arguments[at + 1].name, ElementType.of(FROM_TORCH[dtype]), tuple(shape), None, False)
        for at, (dtype, shape) in examples.items()
        if dtype in FROM_TORCH
    ]
    arguments = Arguments(schema, listing.inputs or traced)
    runner = ScriptRunner(module, arguments, options.inference_mode, device)
    inputs = {each.name: _spec(each, (FREE,) * len(each.dims or ())) for each in traced} | {
        each.name: _spec(each, None)._replace(optional=each.optional and arguments.may_be_left_out(each.name))
        for each in listing.inputs
    }
    if listing.outputs and all(each.element for each in listing.outputs):
        own = {each.name: _spec(each, None) for each in listing.outputs}
    else:
        shapes = {each.name: each.dims for each in traced} | {e.name: _shape(e, listing) for e in listing.inputs}
        own = _outputs_of_a_trial(
            runner, [inputs[name]._replace(shape=shapes[name]) for name in inputs], options, device
        )
    runner.by_own_names = not listing.outputs
    runner.outputs = own | {each.name: own[each.name]._replace(shape=_shape(each, listing)) for each in listing.outputs}
    has_strings = any(spec.element is ElementType.BYTES for spec in (*inputs.values(), *own.values()))
    runner.on_device = device.on_torch and not has_strings
    if options.precision:
        log.warning("precision does not apply to %s, which is TorchScript; convert it beforehand", options.label)
    if runner.state.is_copied:
        written = ", ".join(sorted(runner.state.written)) or "its attributes"
        log.info("%s may write to %s, so each run gets a copy of them as they were saved", options.label, written)
    return runner, Description(
        Signature(inputs, own),
        RowVerdict.UNKNOWN,
        "the rows of a TorchScript model are not followed",
        TORCHSCRIPT,
        {"torch_device": torch_device},
        loaded_bytes=reading.weight_bytes(path),
    )


def _spec(listed: Listed, shape: Shape | None) -> TensorSpec:
    assert listed.element is not None
    return TensorSpec(listed.name, listed.element, shape)


def _shape(listed: Listed, listing: Listing) -> Shape | None:
    """As the model sees it."""
    sizes = listed.dims if listed.reshape is None else listed.reshape
    return None if sizes is None else (FREE,) * listing.leaves_out_rows(sizes, None) + sizes


def _outputs_of_a_trial(
    runner: ScriptRunner, inputs: Sequence[TensorSpec], options: ModelOptions, device: Device
) -> dict[str, TensorSpec]:
    """Runs the model on zeros."""
    listed = [each.name for each in options.listing.outputs]
    try:
        zeros = {spec.name: _zeros(spec) for spec in inputs}
        if sum(array.nbytes for array in zeros.values()) > device.run_memory:
            raise Cause.TOO_LARGE.error("the inputs are larger than run_memory")
        with time_limit(min(options.max_run_seconds, _TRIAL_SECONDS)) as interrupt:
            result = runner.call(zeros, interrupt)
    except OdlaError as failure:
        raise Cause.BAD_REQUEST.error(
            f"a run on zeros did not show its outputs ({failure}); list them in a config.pbtxt, each with its own "
            'data_type and dims: output [ { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [ -1 ] } ]'
        ) from None
    parts = outputs.select(result, listed) if listed else outputs.parts_of(result)
    tensors: dict[str, Any] = {
        name: outputs.as_tensor(name, part) for name, part in parts.items() if listed or part is not None
    }
    return {
        name: TensorSpec(name, outputs.element_of(tensor), None if listed else (FREE,) * tensor.ndim)
        for name, tensor in tensors.items()
    }


def _zeros(spec: TensorSpec) -> Array:
    """They take no memory yet."""
    zero = np.array(b"", np.object_) if spec.element is ElementType.BYTES else np.zeros((), spec.element.dtype)
    return np.broadcast_to(zero, [_TRIAL_SIZE if size == FREE else size for size in spec.dims()])
