"""Image classification and object detection."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
import transformers
from msgspec import Meta

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.transformers.checkpoint import Checkpoint, reading
from tensorpier_server.backends.transformers.pipeline_tasks import interrupts
from tensorpier_server.backends.transformers.pipeline_tasks.base import Parameters, Row
from tensorpier_server.backends.transformers.pipeline_tasks.image_files import decode_image
from tensorpier_server.backends.transformers.pipeline_tasks.timm_backbones import without_timm

MAX_PIXELS = 2**26
MAX_RESIZED_PIXELS = 2**22
_BYTES_PER_PIXEL = 16  # of all the copies on the way to the resize
_GROUP_PIXELS = 32 * 224 * 224
_CPU_GROUP_PIXELS = 4 * 224 * 224  # larger groups fall out of the caches


class ClassificationParameters(Parameters, frozen=True):
    """The parameters of a request for image classification."""

    top_k: Annotated[int, Meta(ge=1)] = 5
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class DetectionParameters(Parameters, frozen=True):
    """The parameters of a request for object detection."""

    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5


class _Vision:
    def __init__(self, checkpoint: Checkpoint, model: Any, pipeline_class: Any) -> None:
        self.model = model
        auto: Any = transformers.AutoImageProcessor
        with reading("its image processor"):
            self._processor = auto.from_pretrained(checkpoint.folder, **checkpoint.reading)
        self._steps = pipeline_class(model=model, image_processor=self._processor, device=checkpoint.torch_device)
        self._max_pixels = min(MAX_PIXELS, checkpoint.device.run_memory // _BYTES_PER_PIXEL)
        self.reported: Mapping[str, str] = {"max_pixels": str(self._max_pixels)}

    def _preprocess(self, row: Row) -> Any:
        interrupts.check()
        image = decode_image(row, self._max_pixels, self._check_resize)
        try:
            return self._steps.preprocess(image)
        except (ValueError, RuntimeError, ZeroDivisionError):
            if max(image.size) < 8 * min(image.size):
                raise
            raise row.refusal(f"has {image.width} x {image.height} pixels, which is too narrow to resize") from None

    def _check_resize(self, row: Row, width: int, height: int) -> None:
        """A resize of the shorter side makes a narrow image vast, even if a crop follows."""
        processor, pixels = self._processor, width * height
        if getattr(processor, "do_resize", True):
            size = dict(getattr(processor, "size", None) or {})
            if not size.get("shortest_edge") or size.get("longest_edge"):
                return
            shorter = size["shortest_edge"] / (getattr(processor, "crop_pct", None) or 1)
            pixels = round(shorter**2 * max(width, height) / min(width, height))
        elif getattr(processor, "do_center_crop", False):
            return
        if pixels > MAX_RESIZED_PIXELS:
            raise row.refusal(
                f"has {width} x {height} pixels, which the model's processor would make {pixels}; "
                f"the limit is {MAX_RESIZED_PIXELS}",
                Cause.TOO_LARGE,
            )


class ImageClassification(_Vision):
    """The likeliest labels of each image. Images that the processor brings to one shape run together."""

    parameters = ClassificationParameters

    def __init__(self, checkpoint: Checkpoint) -> None:
        model = checkpoint.model(transformers.AutoModelForImageClassification)
        super().__init__(checkpoint, model, transformers.ImageClassificationPipeline)
        self._group_pixels = _GROUP_PIXELS if checkpoint.device.is_accelerator else _CPU_GROUP_PIXELS

    def answer(self, rows: Sequence[Row], parameters: ClassificationParameters) -> Sequence[object]:
        answers = []
        for group in self._groups(rows):
            outputs = self._steps.forward({name: torch.cat([each[name] for each in group]) for name in group[0]})
            answers += [
                self._steps.postprocess({"logits": logits}, parameters.function_to_apply, parameters.top_k)
                for logits in outputs["logits"].split(1)
            ]
        return answers

    def _groups(self, rows: Sequence[Row]) -> Iterator[list[Any]]:
        """Only one group is held at a time, as a small file may be a large image."""
        group: list[Any] = []
        for inputs in map(self._preprocess, rows):
            shape = inputs["pixel_values"].shape
            is_full = (len(group) + 1) * shape[-2:].numel() > self._group_pixels
            if group and (is_full or shape != group[0]["pixel_values"].shape):
                yield group
                group = []
            group.append(inputs)
        if group:
            yield group


class ObjectDetection(_Vision):
    """The boxes in each image, in its pixels once it is upright. Each runs alone, as padding would move them."""

    parameters = DetectionParameters

    def __init__(self, checkpoint: Checkpoint) -> None:
        arguments = without_timm(copy.deepcopy(checkpoint.config))
        model = checkpoint.model(transformers.AutoModelForObjectDetection, **arguments)
        super().__init__(checkpoint, model, transformers.ObjectDetectionPipeline)

    def answer(self, rows: Sequence[Row], parameters: DetectionParameters) -> Sequence[object]:
        answers = []
        for row in rows:
            outputs = self._steps.forward(self._preprocess(row))
            for name in ("logits", "pred_boxes"):  # 16 bits cannot tell one pixel from the next
                outputs[name] = outputs[name].float()
            answers.append(self._steps.postprocess(outputs, parameters.threshold))
        return answers
