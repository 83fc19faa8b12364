"""Paddle's multiclass_nms and matrix_nms, which share their inputs, candidates and outputs."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Annotated, TypeVar

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.candidates import Detections, Scores
from tensorpier_server.ops.bmcpu.maths.per_class import (
    TRIED_PER_IMAGE_SURVIVOR,
    best_first,
    best_of_images,
    limit_from,
    nms_per_class,
)
from tensorpier_server.ops.bmcpu.maths.soft_suppression import matrix_decay
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap
from tensorpier_server.ops.bmcpu.nms.common import TIES_DIFFER, as_output, boxes_at, class_major_sizes, tally
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, INT32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_SCORE_THRESHOLD = Float32("Only higher scores take part.", 0)
_NMS_TOP_K = "How many of a class's best boxes take part, or negative for all."
_KEEP_TOP_K = "The most detections of an image, or negative for all."
_BACKGROUND = "The class that is left out, or -1 for none."
_NORMALIZED = "If false, 1 is added to each width and height."

_INDEX = "INT32 [K, 1]: image * B + the box's position."
_NUMS = Output("nums", "INT32 [N]: how many detections each image has.", optional=True)
_LOD = Output("lod", "INT32 [N + 1]: 0, then the running sum of those counts.", optional=True)
_TIES = "Of equal scores the lower class comes first, then the earlier box. A NaN score is never selected."
_RESHAPE_DIFFERS = "With keep_top_k below 0, reshape gives N * C * B rows; the vendor's library gives a negative size."


@dataclass(frozen=True, kw_only=True)
class MulticlassNmsParams:
    score_threshold: Annotated[float, _SCORE_THRESHOLD]
    nms_threshold: Annotated[float, Float32("A box whose IoU with a kept one is above this is dropped.", 4)] = 0.3
    nms_eta: Annotated[float, Float32("If below 1, each kept box scales an nms_threshold above 0.5 by this.", 8)] = 1.0
    keep_top_k: Annotated[int, Int32(_KEEP_TOP_K, 12)]
    nms_top_k: Annotated[int, Int32(_NMS_TOP_K, 16)]
    background_label: Annotated[int, Int32(_BACKGROUND, 20)] = 0
    normalized: Annotated[bool, Bool(_NORMALIZED, 24)] = True
    has_output_nms_num: Annotated[bool, Bool("Returns index and nums.", 25)] = False
    has_batch: Annotated[bool, Bool("Returns lod.", 26)] = False
    return_index: Annotated[bool, Bool("Returns index.")] = False

    @property
    def has_index(self) -> bool:
        return self.return_index or self.has_output_nms_num

    @property
    def returned(self) -> tuple[bool, ...]:
        return True, self.has_index, self.has_output_nms_num, self.has_batch


@dataclass(frozen=True, kw_only=True)
class MatrixNmsParams:
    score_threshold: Annotated[float, _SCORE_THRESHOLD]
    nms_top_k: Annotated[int, Int32(_NMS_TOP_K, 4)]
    keep_top_k: Annotated[int, Int32(_KEEP_TOP_K, 8)]
    normalized: Annotated[bool, Bool(_NORMALIZED, 12)] = True
    background_label: Annotated[int, Int32(_BACKGROUND, 16)] = 0
    post_threshold: Annotated[float, Float32("Only higher decayed scores are returned.", 20)] = 0.0
    use_gaussian: Annotated[bool, Bool("Decays by a Gaussian of the IoU, not linearly.", 24)] = False
    gaussian_sigma: Annotated[float, Float32("Multiplies the Gaussian's exponent.", 28)] = 2.0
    has_output_nms_num: Annotated[bool, Bool("Returns nums.", 32)] = True
    return_lod: Annotated[bool, Bool("Returns lod.")] = False

    @property
    def returned(self) -> tuple[bool, ...]:
        return True, True, self.has_output_nms_num, self.return_lod


Params = TypeVar("Params", MulticlassNmsParams, MatrixNmsParams)


class PaddleNms(OpDefinition[Params]):
    inputs = (
        Input("boxes", REALS, "[N, B, 4]: rows of (x1, y1, x2, y2), shared by all classes."),
        Input("scores", REALS, "[N, C, B]."),
    )
    sized_by_data = True

    @abstractmethod
    def detect(self, boxes: Array, scores: Scores, params: Params) -> Detections: ...

    def output_names(self, input_count: int, params: Params) -> list[str]:
        return [output.name for output in compress(self.outputs, params.returned)]

    def reshape(self, shapes: Sequence[Shape], params: Params) -> list[Shape]:
        images, classes, boxes = class_major_sizes(*shapes)
        rows_each = classes * boxes if params.keep_top_k < 0 else params.keep_top_k
        return self.shapes_for(images * rows_each, images, params)

    def shapes_for(self, rows: int, images: int, params: Params) -> list[Shape]:
        return list(compress([(rows, 6), (rows, 1), (images,), (images + 1,)], params.returned))

    def dtype(self, dtypes: Sequence[DType], params: Params) -> list[DType]:
        return list(compress([FP32, INT32, INT32, INT32], params.returned))

    def compute(self, inputs: Sequence[Array], params: Params) -> list[Array]:
        boxes, scores = inputs
        found = self.detect(boxes, Scores.class_major(scores), params) if scores.size else Detections.none()
        return self.outputs_for(found, boxes, params)

    def outputs_for(self, found: Detections, boxes: Array, params: Params) -> list[Array]:
        _, has_index, has_nums, has_lod = params.returned
        out = new_output((len(found.row), 6))
        out[:, 0], out[:, 1], out[:, 2:] = found.label, found.score, boxes_at(boxes, found.row)
        outputs = [out, as_output(found.row[:, None], INT32)] if has_index else [out]
        if has_nums:
            outputs.append(tally(found.image, new_output((len(boxes),), INT32)))
        if has_lod:
            lod = tally(found.image + 1, new_output((len(boxes) + 1,), INT32))
            outputs.append(lod.cumsum(dtype=INT32, out=lod))
        return outputs


class PaddleMulticlassNms(PaddleNms[MulticlassNmsParams]):
    name = "paddle_multiclass_nms"
    number = 50
    summary = "Non-maximum suppression for each class, then each image's best, as Paddle multiclass_nms does."
    outputs = (
        Output("out", "FP32 [K, 6]: rows of (class, score, x1, y1, x2, y2), by image, class and falling score."),
        Output("index", _INDEX, optional=True),
        _NUMS,
        _LOD,
    )
    layout = ParamLayout(MulticlassNmsParams, struct_size=28)
    notes = (
        _TIES,
        "With no detection at all and no index output, out is the one row (-1, 0, 0, 0, 0, 0) and lod is (0, 1).",
        "As in Paddle, boxes of no area that touch suppress each other. Polygons and 2-D scores are refused.",
    )
    differences = (
        _RESHAPE_DIFFERS,
        "An empty result has an empty index; the vendor's library reports one row.",
        TIES_DIFFER,
    )

    def detect(self, boxes: Array, scores: Scores, params: MulticlassNmsParams) -> Detections:
        return nms_per_class(
            scores,
            lambda candidates: boxes_at(boxes, candidates.row),
            Overlap(params.nms_threshold, offset=not params.normalized, eta=params.nms_eta, paddle=True),
            floor=params.score_threshold,
            background=params.background_label,
            top_k=limit_from(params.nms_top_k),
            image_limit=limit_from(params.keep_top_k),
        )

    def shapes_for(self, rows: int, images: int, params: MulticlassNmsParams) -> list[Shape]:
        """Leaves room for the marker of an empty result."""
        return super().shapes_for(max(rows, 1), images if params.has_index else max(images, 1), params)

    def outputs_for(self, found: Detections, boxes: Array, params: MulticlassNmsParams) -> list[Array]:
        if len(found.row) or params.has_index:
            return super().outputs_for(found, boxes, params)
        marker = as_output(np.array([[-1, 0, 0, 0, 0, 0]]), FP32)
        return [marker, as_output(np.array([0, 1]), INT32)] if params.has_batch else [marker]


class PaddleMatrixNms(PaddleNms[MatrixNmsParams]):
    name = "paddle_matrix_nms"
    number = 52
    summary = "Lowers each score by its box's overlap with better boxes of its class, as Paddle matrix_nms does."
    outputs = (
        Output("out", "FP32 [K, 6]: rows of (class, decayed score, x1, y1, x2, y2), by image and falling score."),
        Output("index", _INDEX),
        _NUMS,
        _LOD,
    )
    layout = ParamLayout(MatrixNmsParams, struct_size=36)
    notes = (
        "Of equal decayed scores the lower class is first, then the higher score before decay, then the earlier box.",
        "A box that falls to post_threshold still decays the others. Terms that are 0 / 0 are left out.",
        "Time can grow with the square of a class's candidates; memory does not.",
    )
    differences = (
        _RESHAPE_DIFFERS,
        "An nms_top_k of 0 gives an empty result; the vendor's library crashes.",
        TIES_DIFFER,
    )

    def detect(self, boxes: Array, scores: Scores, params: MatrixNmsParams) -> Detections:
        limit, sigma = limit_from(params.keep_top_k), params.gaussian_sigma if params.use_gaussian else None
        # Decay raises negative scores. Without those, a score is a bound on what is left of it and of all below it.
        only_falls = params.score_threshold >= 0
        floor = max(params.score_threshold, params.post_threshold) if only_falls else params.score_threshold
        keys = scores.keys_above(floor, params.background_label)

        def attempt(candidates: Detections, starts: Array) -> tuple[Detections, Array]:
            factors = matrix_decay(boxes_at(boxes, candidates.row), starts, not params.normalized, sigma)
            decayed = candidates._replace(score=candidates.score * factors)
            survivors = decayed.take(np.flatnonzero(decayed.score > params.post_threshold))
            best = survivors.take(best_of_images(survivors, scores.images, limit))
            unbeatable = best.image[best.score > candidates.score.min(initial=np.inf)]
            return best, only_falls & (np.bincount(unbeatable, minlength=scores.images)[:, None] == limit)

        first_try = TRIED_PER_IMAGE_SURVIVOR * limit * scores.images if only_falls and limit is not None else len(keys)
        return best_first(scores, keys, limit_from(params.nms_top_k), first_try, attempt)
