"""The detection output of SSD, and Anakin's forms of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Annotated, Any

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.detection.table import TABLE_NOTE, detection_table, table_shape
from tensorpier_server.ops.bmcpu.maths.candidates import Detections, Scores
from tensorpier_server.ops.bmcpu.maths.decoding import decoded_box, four_at, put_four
from tensorpier_server.ops.bmcpu.maths.per_class import limit_from, nms_per_class
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap
from tensorpier_server.ops.checks import require_int32_positions
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Out
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Choice, Float32, Int32
from tensorpier_server.ops.params import ParamLayout

_LOWEST = float(np.finfo(np.float32).min)


class CodeType(IntEnum):
    CORNER = 1
    CENTER_SIZE = CENTRE_SIZE = 2
    CORNER_SIZE = 3


@dataclass(frozen=True, kw_only=True)
class SsdParams:
    num_classes: Annotated[int, Int32("Ignored: the shapes tell it.", offset=0)] = 0
    share_location: Annotated[bool, Bool("All classes share one box for each prior.", offset=4)] = True
    background_label_id: Annotated[int, Int32("The class to leave out; -1 for none.", offset=8)] = 0
    nms_threshold: Annotated[float, Float32("An IoU above this suppresses a box.", offset=12)] = 0.3
    top_k: Annotated[int, Int32("The most candidates in a class; negative for no limit.", offset=16)] = -1
    code_type: Annotated[int, Choice("How loc is coded.", offset=20, among=CodeType)] = CodeType.CORNER
    keep_top_k: Annotated[int, Int32("The most detections in an image; negative for no limit.", offset=24)] = -1
    confidence_threshold: Annotated[float, Float32("A candidate's score is above this.", offset=28)] = _LOWEST
    num_priors: Annotated[int, Int32("Ignored: the shapes tell it.", offset=32)] = 0
    num_loc_classes: Annotated[int, Int32("L: 1 with share_location, and otherwise C.", offset=36, minimum=1)] = 1
    variance_encoded_in_target: Annotated[bool, Bool("Do not multiply loc by the variances.", offset=40)] = False
    eta: Annotated[float, Float32("If below 1, each kept box scales a threshold above 0.5 by this.", offset=44)] = 1.0
    objectness_score: Annotated[float, Float32("Ignored.", offset=48, ignored=True)] = 0.01


@dataclass(frozen=True, kw_only=True)
class AnakinParams(SsdParams):
    code_type: Annotated[
        int, Choice("How loc and arm_loc are coded; ignored with two inputs.", offset=20, among=CodeType, unlisted=True)
    ] = CodeType.CORNER
    objectness_score: Annotated[float, Float32("A prior with a lower objectness is of class 0.", offset=48)] = 0.01


class SsdDetectionOutput(OpDefinition[SsdParams]):
    name = "ssd_detection_output"
    number = 0
    summary = "Decodes an SSD's boxes and keeps the best by NMS within each class, as Caffe-SSD's DetectionOutput."
    inputs: tuple[Input, ...] = (
        Input("loc", REALS, "[N, ...], read as [N, P, L, 4]: the deltas against each prior."),
        Input("conf", REALS, "[N, ...], read as [N, P, C]: final scores."),
        Input("priors", REALS, "Its first 8P values are read as [2, P, 4]: the corner boxes, then their variances."),
    )
    outputs = (Output("detections", "FP32 [1, 1, K, 7]: image, class, score, x1, y1, x2, y2."),)
    layout: ParamLayout[Any] = ParamLayout(SsdParams, struct_size=52)
    sized_by_data = True
    notes: tuple[str, ...] = (
        "Rows go by image, class and score. Of equal scores the lower class wins, and then the lower prior.",
        TABLE_NOTE,
        "Boxes are not clipped. N, P and C must be at least 1.",
    )
    differences: tuple[str, ...] = (
        "Scores are ordered exactly; the vendor's library takes close ones as equal, and orders ties arbitrarily.",
        "Without share_location each class has its own boxes; the vendor's library reads out of bounds.",
        "Shared boxes are decoded when there is no background class; the vendor's library leaves them uninitialised.",
        "Reshape gives a true bound when keep_top_k is 0 or less; the vendor's library gives no positive size.",
    )

    def reshape(self, shapes: Sequence[Shape], params: SsdParams) -> list[Shape]:
        images, priors, classes = _sizes(shapes, params)
        most = params.keep_top_k
        if most < 0:
            most = classes * (priors if params.top_k < 0 else min(params.top_k, priors))
        return [table_shape(images * max(most, 1))]

    def dtype(self, dtypes: Sequence[DType], params: SsdParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: SsdParams) -> list[Array]:
        images, priors, classes = _sizes([array.shape for array in inputs], params)
        boxes_of = _box_reader(inputs, priors, params)
        found = nms_per_class(
            _scores(inputs, (images, priors, classes), params.objectness_score),
            boxes_of,
            Overlap(params.nms_threshold, eta=params.eta),
            floor=params.confidence_threshold,
            background=params.background_label_id,
            top_k=limit_from(params.top_k),
            image_limit=limit_from(params.keep_top_k),
        )
        return [detection_table(images, found.image, found.label, found.score, boxes_of(found))]


class AnakinDetectOutput(SsdDetectionOutput):
    name = "anakin_detect_output"
    number = 1
    summary = "SSD's detection output, also for decoded boxes and for RefineDet, as Anakin's DetectionOutput."
    inputs = (
        Input("loc", REALS, "[N, ...], read as [N, P, L, 4]: deltas, or with two inputs the corner boxes themselves."),
        Input("conf", REALS, "[N, ...], read as [N, P, C], or with two inputs as [N, C, P]: final scores."),
        replace(SsdDetectionOutput.inputs[2], optional=True),
        Input(
            "arm_conf", REALS, "[N, ...], read as [N, P, 2]: the second of each pair is the objectness.", optional=True
        ),
        Input("arm_loc", REALS, "[N, ...], read as [N, P, 4]: deltas that refine the priors.", optional=True),
    )
    layout = ParamLayout(AnakinParams, struct_size=52)
    notes = (
        "It takes 2, 3 or 5 inputs. With 3, it is ssd_detection_output.",
        "With 5, loc is decoded against the refined priors, with the original variances. A prior whose objectness is "
        "below objectness_score scores 1 for class 0 and 0 for the others, whatever background_label_id is.",
        *SsdDetectionOutput.notes,
    )
    differences = (
        "Each image of a batch uses its own boxes, arm_conf and arm_loc; the vendor's library mixes the images up.",
        *SsdDetectionOutput.differences,
    )

    def inputs_for(self, count: int, params: SsdParams) -> Sequence[Input]:
        if count not in (2, 3, 5):
            names = ", ".join(declared.name for declared in self.inputs)
            raise Cause.BAD_REQUEST.error(f"takes the first 2, 3 or 5 of the inputs {names}, but {count} came")
        if count > 2 and not isinstance(params.code_type, CodeType):
            raise Cause.BAD_REQUEST.error(
                f"param code_type must be {Choice('', among=CodeType).expected}, but {params.code_type} came"
            )
        return self.inputs[:count]


def _sizes(shapes: Sequence[Shape], params: SsdParams) -> tuple[int, int, int]:
    """N, P and C."""
    loc, conf, *others = shapes
    if params.share_location and params.num_loc_classes != 1:
        raise Cause.BAD_REQUEST.error(
            f"param num_loc_classes must be 1 with share_location, but {params.num_loc_classes} came"
        )
    if not loc or not loc[0]:
        raise Cause.BAD_SHAPE.error(f"input loc must have shape [N, ...] with N above 0, but {list(loc)} came")
    images = loc[0]
    priors = _free_size("loc", loc, images, "P", params.num_loc_classes, 4)
    classes = _free_size("conf", conf, images, priors, "C")
    require_int32_positions("conf", images * priors * classes)
    if not params.share_location and params.num_loc_classes != classes:
        raise Cause.BAD_REQUEST.error(
            f"param num_loc_classes must be {classes}, the number of classes in input conf, without share_location, "
            f"but {params.num_loc_classes} came"
        )
    if others and math.prod(others[0]) < 8 * priors:
        raise Cause.BAD_SHAPE.error(
            f"input priors must hold at least {8 * priors} values, 8 for each prior, but its shape is {list(others[0])}"
        )
    for name, shape, columns in zip(("arm_conf", "arm_loc"), others[1:], (2, 4), strict=False):
        _free_size(name, shape, images, priors, columns)
    return images, priors, classes


def _free_size(name: str, shape: Shape, images: int, *pattern: int | str) -> int:
    """What the letter in the pattern stands for, if each image's values are read in that shape."""
    fixed = [size for size in pattern if isinstance(size, int)]
    free, rest = divmod(math.prod(shape[1:]), math.prod(fixed))
    if shape[:1] != (images,) or rest or not free or (free > 1 and len(fixed) == len(pattern)):
        due = ", ".join(map(str, (images, *pattern)))
        raise Cause.BAD_SHAPE.error(
            f"input {name} must have shape [{images}, ...] and hold the values of a non-empty [{due}], "
            f"but {list(shape)} came"
        )
    return free


def _scores(inputs: Sequence[Array], sizes: tuple[int, int, int], least_objectness: float) -> Scores:
    images, priors, classes = sizes
    if len(inputs) == 2:
        return Scores.class_major(inputs[1].reshape(images, classes, priors))
    conf = inputs[1].reshape(-1, classes)
    if len(inputs) == 5:
        conf = conf.copy()
        conf[np.flatnonzero(inputs[3].reshape(-1)[1::2] < least_objectness)] = np.eye(1, classes, dtype=FP32)
    return Scores.box_major(conf.reshape(sizes))


def _box_reader(inputs: Sequence[Array], prior_count: int, params: SsdParams) -> Callable[[Detections], Array]:
    """Decodes only the boxes that it is asked for."""
    loc = inputs[0].reshape(-1, 4)

    def boxes_of(found: Detections) -> Array:
        deltas = loc.take(found.row if params.share_location else found.row * params.num_loc_classes + found.label, 0)
        if len(inputs) == 2:
            return deltas
        table = inputs[2].reshape(-1)[: 8 * prior_count].reshape(2, -1, 4)
        boxes, variances = table.take(found.row - found.image * prior_count, 1)
        if len(inputs) == 5:
            boxes = _decoded(boxes, variances, inputs[4].reshape(-1, 4).take(found.row, 0), params)
        return _decoded(boxes, variances, deltas, params)

    return boxes_of


def _decoded(priors: Array, variances: Array, deltas: Array, params: SsdParams) -> Array:
    if not params.variance_encoded_in_target:
        deltas = deltas * variances
    if params.code_type == CodeType.CENTER_SIZE:
        boxes = np.empty_like(priors)
        _decode_centre_size(priors.reshape(-1), deltas.reshape(-1), boxes.reshape(-1))
        return boxes
    if params.code_type == CodeType.CORNER_SIZE:
        deltas = deltas * np.tile(priors[:, 2:] - priors[:, :2], 2)
    moved: Array = priors + deltas
    return moved


@kernel
def _decode_centre_size(priors: Floats1, deltas: Floats1, boxes: Out[Floats1]) -> None:
    for k in range(len(boxes) // 4):
        put_four(boxes, k, decoded_box(four_at(priors, k), four_at(deltas, k), np.float32(0)))
