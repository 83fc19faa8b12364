"""What the NMS ops share besides their maths."""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import DTypeLike

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.boxes import corners_from_centres, sort_corners
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.param_types import INT32_MAX
from tensorpier_server.ops.run_context import new_output

TIES = "Of equal scores the lower index comes first. A NaN score is never selected."
TIES_DIFFER = "Equal scores keep their order; the vendor's library orders them arbitrarily."


class BoxFormat(IntEnum):
    CORNERS = CORNER = 0
    CENTER = CENTRE = 1


def require_rankable(name: str, shape: Shape) -> None:
    if math.prod(shape) > INT32_MAX:
        raise Cause.BAD_SHAPE.error(f"input {name} may hold {INT32_MAX} elements, but its shape is {list(shape)}")


def class_major_sizes(boxes: Shape, scores: Shape) -> Shape:
    """The numbers of images, classes and boxes."""
    require_shape("boxes", boxes, "N", "B", 4)
    require_shape("scores", scores, boxes[0], "C", boxes[1])
    require_rankable("scores", scores)
    return scores


def boxes_at(boxes: Array, rows: Array) -> Array:
    return boxes.reshape(-1, 4).take(rows, axis=0)


def sorted_boxes_at(boxes: Array, rows: Array, given_as: BoxFormat = BoxFormat.CORNERS) -> Array:
    some = boxes_at(boxes, rows)
    corners = corners_from_centres(some) if given_as is BoxFormat.CENTER else some
    sort_corners(corners)
    return corners


def as_output(values: Array, dtype: DTypeLike) -> Array:
    output = new_output(values.shape, dtype)
    output[...] = values
    return output


def tally(places: Array, counts: Array) -> Array:
    """Fills `counts` with how often each flat place occurs. Unlike `bincount`, it makes no wider copy."""
    counts.fill(0)
    np.add.at(counts.reshape(-1), places, counts.dtype.type(1))
    return counts
