"""Serves the tasks that take files or texts whole: vision, token classification, translation and speech to text."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.text import Task
from tensorpier_server.backends.transformers.checkpoint import Checkpoint, weight_bytes
from tensorpier_server.backends.transformers.loaded import Loaded
from tensorpier_server.backends.transformers.pipeline_tasks import interrupts
from tensorpier_server.backends.transformers.pipeline_tasks.base import Parameters, Pipeline, Row
from tensorpier_server.backends.transformers.pipeline_tasks.speech import SpeechToText
from tensorpier_server.backends.transformers.pipeline_tasks.token_classification import TokenClassification
from tensorpier_server.backends.transformers.pipeline_tasks.translation import Translation
from tensorpier_server.backends.transformers.pipeline_tasks.vision import ImageClassification, ObjectDetection
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors
from tensorpier_server.spec.text import TextDescription, signature_of

_PIPELINES: dict[Task, Callable[[Checkpoint], Pipeline[Any]]] = {
    Task.IMAGE_CLASSIFICATION: ImageClassification,
    Task.OBJECT_DETECTION: ObjectDetection,
    Task.TOKEN_CLASSIFICATION: TokenClassification,
    Task.TRANSLATION: Translation,
    Task.SPEECH_TO_TEXT: SpeechToText,
}
_JSON = msgspec.json.Encoder(enc_hook=lambda scalar: scalar.item())  # pipelines return numpy's scalars


def load(checkpoint: Checkpoint, task: Task) -> Loaded:
    pipeline, description = _PIPELINES[task](checkpoint), TextDescription(task)
    interrupts.add_checks(pipeline.model)
    return Loaded(PipelineRunner(pipeline, description), description, weight_bytes(pipeline.model), pipeline.reported)


class PipelineRunner:
    """Gives each row of a task's one input to its pipeline, and returns a text or JSON for each."""

    on_device = False

    def __init__(self, pipeline: Pipeline[Any], description: TextDescription) -> None:
        self._pipeline = pipeline
        self._task = description.task
        signature = signature_of(description)
        (self._input,), (self._output,) = signature.inputs, signature.outputs

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors:
        parameters = self._checked(params or {})
        rows = [Row(bytes(content), self._input) for content in inputs[self._input]]
        with torch.inference_mode(), interrupts.obeying(scope.interrupt):
            answers = self._pipeline.answer(rows, parameters)
        encoded = [each.encode() if isinstance(each, str) else _JSON.encode(each) for each in answers]
        return {self._output: np.array(encoded, object)}

    def trim(self) -> None:
        """Nothing is kept between runs."""

    def _checked(self, given: dict[str, Any]) -> Parameters:
        kind: type[Parameters] = self._pipeline.parameters
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - kind.__struct_fields__:
            known = ", ".join(kind.__struct_fields__)
            raise Cause.BAD_REQUEST.error(f"{self._task} has no parameter {quoted(min(unknown))}; it takes {known}")
        try:
            return msgspec.convert(given, kind, strict=False)  # forms and command lines give numbers as text
        except msgspec.ValidationError as failure:
            problem, _, name = str(failure).rpartition(" - at `$.")
            raise Cause.BAD_REQUEST.error(f"bad parameter {name.rstrip('`')!r}: {problem[:100]}") from None
