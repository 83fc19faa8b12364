"""From scores to detections: NMS within each class, then the best of each image."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.candidates import Detections, Scores, grouped
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap, greedy_nms

# Given what `Scores.ranked` gives for the best candidates: the survivors, and for each image and class (in an array
# that broadcasts to [N, C]) whether worse candidates could no longer change them.
Attempt: TypeAlias = Callable[[Detections, Array], tuple[Detections, Array]]

# How many candidates the first attempt takes for each survivor that is wanted. NMS itself stops at a class's limit.
_TRIED_PER_CLASS_SURVIVOR = 16
TRIED_PER_IMAGE_SURVIVOR = 3


def nms_per_class(
    scores: Scores,
    boxes_of: Callable[[Detections], Array],
    rule: Overlap,
    *,
    floor: float,
    background: int = -1,
    top_k: int | None = None,
    class_limit: int | None = None,
    image_limit: int | None = None,
) -> Detections:
    """The survivors by image, class and score.

    The candidates of a class are its best `top_k` scores above `floor`, and NMS keeps `class_limit` of them at most.
    An image then keeps its best `image_limit`; of equal scores the lower class stays, then the lower row.

    `boxes_of` gives contiguous float32 corners [K, 4]. It is asked only for candidates that may matter, so it can
    decode them as they come, and it may be asked more than once.
    """
    keys = scores.keys_above(floor, background)
    most = first_try = len(keys)
    if class_limit is not None:
        most, first_try = class_limit, _TRIED_PER_CLASS_SURVIVOR * class_limit * scores.images * scores.classes
    if image_limit is not None:
        most, first_try = min(most, image_limit), min(first_try, TRIED_PER_IMAGE_SURVIVOR * image_limit * scores.images)

    def attempt(candidates: Detections, starts: Array) -> tuple[Detections, Array]:
        positions = greedy_nms(boxes_of(candidates), rule, most, starts)
        kept = candidates.take(positions)
        ends = positions.searchsorted(starts)
        counts = (ends[1:] - ends[:-1]).reshape(scores.images, scores.classes)
        if image_limit is None:
            return kept, counts >= most
        settled = (counts >= most) | (counts.sum(axis=1, keepdims=True) >= image_limit)
        return kept.take(np.sort(best_of_images(kept, scores.images, image_limit))), settled

    return best_first(scores, keys, top_k, first_try, attempt)


def best_first(scores: Scores, keys: Array, top_k: int | None, first_try: int, attempt: Attempt) -> Detections:
    """Attempts on more and more of the best keys, until the rest cannot matter. Most are then never even sorted.

    This works because a candidate's fate depends only on better ones.
    """
    wanted = first_try if top_k is None else min(first_try, 2 * top_k * scores.images * scores.classes)
    tried, rest = keys[:0], keys
    while True:
        if 2 * wanted < len(rest):
            rest.partition(wanted)
        else:
            wanted = len(rest)
        rest[:wanted].sort()
        tried, rest = np.concatenate([tried, rest[:wanted]]), rest[wanted:]
        candidates, starts = scores.ranked(tried, top_k)
        survivors, settled = attempt(candidates, starts)
        if not len(rest) or settled.all():
            return survivors
        settled = settled | (starts[1:] - starts[:-1] == top_k).reshape(scores.images, scores.classes)
        if settled.any():
            rest = rest[~settled.take(scores.lists_of(rest))]
        if not len(rest):
            return survivors
        wanted = 4 * len(tried) + 1


def best_of_images(detections: Detections, images: int, limit: int | None) -> Array:
    """The positions of each image's best `limit`, by image and then score. Equal scores keep their order."""
    order = by_score(detections.score)
    positions: Array = order[grouped(detections.image[order], images, limit)[0]]
    return positions


def limit_from(count: int) -> int | None:
    """For params where a negative count means no limit."""
    return None if count < 0 else count
