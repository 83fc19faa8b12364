"""Slow, plain box arithmetic that shares nothing with the ops, and ways to draw its inputs."""

import math

import numpy as np


def sigmoid(values):
    return 1 / (1 + np.exp(-np.asarray(values, float)))


def ranked(scores):
    return sorted(range(len(scores)), key=lambda position: -scores[position])


def iou(a, b, pixel):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + pixel, 0) * max(y2 - y1 + pixel, 0)

    shared = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    return float(np.float32(shared / (area(*a) + area(*b) - shared))) if shared else 0


def nms(boxes, suppresses, pixel=0, limit=None):
    """`suppresses` gets an IoU, and the number of boxes kept so far."""
    boxes, kept = np.reshape(boxes, (-1, 4)).tolist(), []
    for position, box in enumerate(boxes):
        if len(kept) != limit and not any(suppresses(iou(box, boxes[rival], pixel), len(kept)) for rival in kept):
            kept.append(position)
    return kept


def centre_size(source, deltas, pixel):
    size = np.subtract(source[2:], source[:2], dtype=float) + pixel
    return source[:2] + size / 2 + deltas[:2] * size, size * np.exp(np.asarray(deltas[2:], float))


def corners(centre, size, pixel=0):
    return np.concatenate([centre - size / 2, centre + size / 2 - pixel])


def caffe2_box(source, deltas, pixel, height, width):
    bounded = np.minimum(deltas, [math.inf, math.inf, math.log(1000 / 16), math.log(1000 / 16)])
    return corners(*centre_size(source, bounded, pixel), pixel).clip(0, [width - pixel, height - pixel] * 2)


def table(rows, images):
    return np.array(rows or [(image, *[-1] * 6) for image in range(images)]).reshape(1, 1, -1, 7)


def assert_close(got, due, tolerance=1e-5):
    np.testing.assert_allclose(got, np.asarray(due, np.float32), rtol=tolerance, atol=tolerance, strict=True)


def normal(rng, *shape, scale=1):
    return rng.normal(0, scale, shape).astype(np.float32)


def eighths(rng, *shape):
    """Scores that tie with each other, and meet thresholds exactly."""
    return (rng.integers(9, size=shape) / 8).astype(np.float32)


def whole_boxes(rng, count, reach):
    low = rng.integers(reach, size=(count, 2))
    return np.hstack([low, low + rng.integers(1, reach + 1, size=(count, 2))]).astype(np.float32)


def choose(rng, **options):
    return {name: values[rng.integers(len(values))] for name, values in options.items()}
