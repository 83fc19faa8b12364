"""Runs a plain class, which has `predict` on dicts of arrays and perhaps `load`, as a model of Triton's kind."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorpier_server.backends.python import dlpack, link
from tensorpier_server.backends.python.auto_complete import ModelConfig
from tensorpier_server.backends.python.inference import (
    RESPONSE_COMPLETE_FINAL,
    InferenceRequest,
    InferenceResponse,
    Tensor,
)
from tensorpier_server.backends.python.tensors import StatusError
from tensorpier_server.backends.python.threads import event_loop

if TYPE_CHECKING:
    from tensorpier.protocol.tensors import Array


class _Inputs(dict):  # type: ignore[type-arg]
    """With no signature to check a request against, a missing input shows only when the model reaches for it."""

    def __missing__(self, name: str) -> None:
        raise StatusError("BAD_REQUEST", f"input {name!r} is missing")


class PlainModel:
    """A batch is joined along its rows for one call of `predict`. A `predict` that yields sends many responses."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._yields = inspect.isgeneratorfunction(model.predict)

    def auto_complete_config(self, config: ModelConfig) -> ModelConfig:
        if self._yields:
            config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        if (load := getattr(self._model, "load", None)) is not None:
            needed = [each for each in inspect.signature(load).parameters.values() if each.default is each.empty]
            load(*[Path(link.current.model_dir)] * any(each.kind <= each.POSITIONAL_OR_KEYWORD for each in needed))

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse] | None:
        members = [_Inputs((each.name(), each.as_numpy()) for each in request.inputs()) for request in requests]
        if self._yields:
            for at, request in enumerate(requests):
                self._stream(request, members[at])
            return None
        parts = (
            self._predict_together(members) if len(members) > 1 and _can_join(members) else map(self._predict, members)
        )
        return [_response(requests[at], outputs) for at, outputs in enumerate(parts)]

    def _predict(self, inputs: _Inputs) -> dict[str, Array]:
        outputs = self._model.predict(inputs)
        if inspect.iscoroutine(outputs):
            outputs = event_loop().run_until_complete(outputs)
        return _arrays(outputs)

    def _predict_together(self, members: list[_Inputs]) -> list[dict[str, Array]]:
        outputs = self._predict(
            _Inputs((name, np.concatenate([each[name] for each in members])) for name in members[0])
        )
        bounds = [0, *itertools.accumulate(len(next(iter(each.values()))) for each in members)]
        for name, array in outputs.items():
            if array.shape[:1] != (bounds[-1],):
                raise TypeError(f"output {name!r} does not have one row for each row of the batch")
        return [{name: outputs[name][bounds[at] : bounds[at + 1]] for name in outputs} for at in range(len(members))]

    def _stream(self, request: InferenceRequest, inputs: _Inputs) -> None:
        sender = request.get_response_sender()
        for outputs in self._model.predict(inputs):
            sender.send(_response(request, _arrays(outputs)))
            if sender.is_cancelled():
                break
        sender.send(flags=RESPONSE_COMPLETE_FINAL)


def _can_join(members: list[_Inputs]) -> bool:
    """Not ragged inputs, nor those whose rows differ within a request."""
    forms = {tuple((name, array.dtype, array.shape[1:]) for name, array in each.items()) for each in members}
    rows = [{array.shape[:1] for array in each.values()} for each in members]
    return len(forms) == 1 and all(len(counts) == 1 and () not in counts for counts in rows)


def _arrays(outputs: object) -> dict[str, Array]:
    if not isinstance(outputs, Mapping):
        raise TypeError(f"predict must give a dict of arrays, and not {type(outputs).__name__}")
    return {name: _array(value) for name, value in outputs.items()}


def _array(value: Any) -> Array:
    if hasattr(value, "__dlpack__"):
        return dlpack.to_array(value)
    array = np.asarray(value)
    return np.array(value, object) if array.dtype.kind == "S" else array  # which would lose trailing zeros


def _response(request: InferenceRequest, outputs: dict[str, Array]) -> InferenceResponse:
    if not link.current.decoupled and (unknown := request.requested_output_names() - set(outputs)):
        names = ", ".join(map(repr, outputs)) or "none"
        raise StatusError(
            "BAD_REQUEST", f"output {min(unknown)[:100]!r} is unknown; the model gave the outputs {names}"
        )
    return InferenceResponse([Tensor(name, array) for name, array in outputs.items()])
