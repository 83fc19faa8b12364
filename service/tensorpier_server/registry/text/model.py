"""What the engine knows of a Hugging Face model."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tensorpier.protocol.tensors import Array
from tensorpier.protocol.text import Task
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.text.tokenizer import TextTokenizer
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.spec.text import ENCODER_TASKS, MAX_STEP_SEQUENCES, ON_REQUEST

if TYPE_CHECKING:
    from tensorpier_server.registry.text.chat import ChatTemplate

# Batches of texts are bounded by their predicted time, which goes by their tokens.
_BATCH_TEXTS = 1024


class TextModel(Model):
    """A model whose requests the engine turns into other jobs. Making one reads its tokenizer, which can be slow."""

    def __init__(
        self,
        name: str,
        version: str,
        description: Description,
        config: ModelConfig,
        counters: Counters,
        max_result_bytes: int,
    ) -> None:
        assert description.text is not None
        self.text = text = description.text
        self.tokenizer = TextTokenizer(text) if text.tokenizer else None
        self.template: ChatTemplate | None = None
        self.recomputing: list[Callable[[], float]] = []  # for each device: how long a decoder has been at that
        if text.decoding is not None and text.decoding.chat_template:
            from tensorpier_server.registry.text import chat  # it needs the `transformers` extra

            control_tokens = self.tokenizer.control_tokens if self.tokenizer else None
            self.template = chat.ChatTemplate(text.decoding.chat_template, text.decoding.special_tokens, control_tokens)
        if text.decoding is not None:
            prompt_format = {"prompt_format": "chat" if self.template else "text"}
            description = description._replace(parameters=description.parameters | prompt_format)
        super().__init__(name, version, description, config, counters, max_result_bytes)
        self.task, self.is_plain, self.target.padding = text.task, False, None
        self._label_with_task = f"{self._label} ({text.task})"  # wrong inputs are often those of another task
        self.target.takes_client_tensors = False
        self.max_result_bytes = max_result_bytes
        self.is_private = config.options.batch_across_tenants is False
        given = config.max_batch_size is not None or config.settings.max_batch_size is not None
        if text.task is Task.GENERATION:
            most = config.options.max_batch_size if given else MAX_STEP_SEQUENCES
            self.target.max_batch_size = min(most, MAX_STEP_SEQUENCES)
        elif text.task in ENCODER_TASKS and not given:
            self.target.max_batch_size = _BATCH_TEXTS
        self._usual_outputs = tuple(name for name in self.signature.outputs if name not in ON_REQUEST)

    @property
    def batches_only_equal_lengths(self) -> bool:
        return False

    def job(self, given: Sequence[tuple[str, Array]], wanted: Sequence[str]) -> Job:
        """It is not for the scheduler: its `params` is this model, for `engine.text`."""
        inputs = self.signature.check_inputs(self._label_with_task, given)
        outputs = self.signature.check_outputs(self._label, wanted) if wanted else self._usual_outputs
        return Job(self.target, inputs, outputs, size_of(inputs), self)

    def reads_in_place(self, device: Device) -> bool:
        return False
