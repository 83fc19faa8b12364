"""From scores to detections: NMS within each class, then the best of each image."""

from collections.abc import Callable

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.candidates import Detections, Scores, grouped
from tensorpier_server.ops.bmcpu.maths.suppression import Overlap, greedy_nms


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
    keys.sort()
    ranked = scores.located(keys)
    order, starts = grouped(ranked.image * scores.classes + ranked.label, scores.images * scores.classes, top_k)
    kept = order[greedy_nms(boxes_of(ranked.take(order)), rule, class_limit, starts)]
    if image_limit is not None:
        by_score = np.sort(kept)
        best, _ = grouped(ranked.image[by_score], scores.images, image_limit)
        kept = kept[np.isin(kept, by_score[best])]
    return ranked.take(kept)


def limit_from(count: int) -> int | None:
    """For params where a negative count means no limit."""
    return None if count < 0 else count
