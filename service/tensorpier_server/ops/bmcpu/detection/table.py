"""The table in which Caffe's detection layers answer."""

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.run_context import new_output

TABLE_NOTE = (
    "An image without detections adds no row. If the whole batch has none, there is a row for each image: "
    "its index, and then -1 six times."
)


def table_shape(rows: int) -> Shape:
    return 1, 1, rows, 7


def empty_table(images: int) -> Array:
    table = new_output(table_shape(images))
    table.fill(-1)
    table[0, 0, :, 0] = np.arange(images)
    return table


def detection_table(images: int, image: Array, label: Array, score: Array, boxes: Array) -> Array:
    if not len(boxes):
        return empty_table(images)
    table = new_output(table_shape(len(boxes)))
    columns = table[0, 0].T
    columns[0], columns[1], columns[2], columns[3:] = image, label, score, boxes.T
    return table
