"""Plain, slow NMS for the tests to compare with, and inputs that make its rules matter."""

import numpy as np

F = np.float32


def pick(rng, *options):
    return options[rng.integers(len(options))]


def draw_boxes(rng, *shape):
    """Whole numbers, so that IoUs meet thresholds exactly. Some boxes are empty, inverted or the same."""
    low = rng.integers(0, pick(rng, 3, 12, 60), (*shape, 2))
    return np.concatenate([low, low + rng.integers(pick(rng, -2, 0, 1), 7, (*shape, 2))], axis=-1).astype(F)


def draw_scores(rng, *shape):
    """From -1/4 to 1, with many ties or few."""
    steps = pick(rng, 4, 1024)
    return (rng.integers(-steps // 4, steps + 1, shape) / steps).astype(F)


def ranked(scores, floor, top_k=-1):
    order = sorted(np.flatnonzero(scores > F(floor)).tolist(), key=lambda position: -scores[position])
    return order if top_k < 0 else order[:top_k]


def sorted_corners(boxes):
    return np.hstack([np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])])


def iou(box, others, pixel=0):
    def area(low, high):
        return np.maximum(high - low + F(pixel), 0).prod(axis=-1)

    shared = area(np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:]))
    union = area(box[:2], box[2:]) + area(others[:, :2], others[:, 2:]) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def paddle_iou(box, others, pixel):
    def area(boxes):
        sides = boxes[..., 2:] - boxes[..., :2]
        return np.where((sides < 0).any(axis=-1), 0, (sides + F(pixel)).prod(axis=-1))

    apart = ((others[:, :2] > box[2:]) | (others[:, 2:] < box[:2])).any(axis=1)
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + F(pixel)).prod(axis=1)
    with np.errstate(all="ignore"):
        return np.where(apart, 0, shared / (area(box) + area(others) - shared))


def greedy(order, suppresses):
    """`suppresses(candidate, kept)` tells for each kept position whether it suppresses the candidate."""
    kept = np.empty(0, int)
    for candidate in order:
        if not suppresses(candidate, kept).any():
            kept = np.append(kept, candidate)
    return kept.tolist()


def best(detections, limit):
    """Of tuples that start with a score, the best by score. Negative keeps all."""
    order = sorted(range(len(detections)), key=lambda position: -detections[position][0])
    return order if limit < 0 else order[:limit]


def assert_outputs(outputs, due):
    for got, each in zip(outputs, due, strict=True):
        np.testing.assert_array_equal(got, each, strict=True)
