"""Shapes, types, refusals and memory of the region ops."""

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.run_context import RunContext
from tests.ops.bmcpu.regions.drawing import F32
from tests.ops.calls import memory_under, process, refused, reshape, run, zeros

POOL, MXNET, TORCH, CROP = "roi_pooling", "roialign", "pytorch_roi_align", "crop_and_resize"
LEVELS, CONCAT, DEFORM = "distribute_fpn_proposals", "distribute_fpn_proposals_roi_align_concat", "deform_psroipooling"

GRID = {"pooled_height": 2, "pooled_width": 3}
LEVEL = GRID | {"spatial_scale": 1}
DATA, ROIS = np.arange(2 * 24 * 5 * 6, dtype=F32).reshape(2, 24, 5, 6) % 97, F32([[1, 0, 0, 3, 4]] * 7)
VALID = {
    POOL: ([DATA, ROIS], GRID),
    MXNET: ([DATA, ROIS], GRID),
    TORCH: ([DATA, ROIS], GRID),
    CROP: ([DATA, F32([[0, 0, 1, 1]] * 7), np.ones(7, np.int32)], {"crop_h": 2, "crop_w": 3}),
    LEVELS: ([ROIS], {}),
    CONCAT: ([ROIS, *[DATA] * 4], {"ra": [LEVEL] * 4}),
    DEFORM: ([DATA, ROIS, zeros(7, 4, 3, 3)], {"spatial_scale": 1, "output_dim": 6, "group_size": 2, "pooled_size": 3}),
}


def changed(op, changes):
    """A valid call, in which numbers pick inputs to replace, or with None to leave off, and names pick params."""
    inputs, params = VALID[op]
    inputs = [changes.get(position, array) for position, array in enumerate(inputs)]
    params = params | {name: value for name, value in changes.items() if isinstance(name, str)}
    return [array for array in inputs if array is not None], params


def on_image(index):
    return F32([[index, 0, 0, 1, 1]] * 7)


@pytest.mark.parametrize(
    ("op", "changes", "due"),
    [
        (POOL, {1: zeros(7, 5, 1, 1)}, [(7, 24, 2, 3)]),
        (MXNET, {1: zeros(0, 4, 1)}, [(0, 24, 2, 3)]),
        (MXNET, {"position_sensitive": 1}, [(7, 4, 2, 3)]),
        (TORCH, {}, [(7, 24, 2, 3)]),
        (CROP, {}, [(7, 24, 2, 3)]),
        (LEVELS, {0: zeros(7, 4)}, [(7, 5)] * 4 + [(7,)]),
        (LEVELS, {"roi_max_level": 33}, [(7, 5)] * 32 + [(7,)]),
        (CONCAT, {4: zeros(2, 24, 1, 1)}, [(7, 24, 2, 3), (7,)]),
        (DEFORM, {2: None, "no_trans": True}, [(7, 6, 3, 3)]),
    ],
)
def test_reshape(op, changes, due):
    inputs, params = changed(op, changes)
    assert reshape(op, [array.shape for array in inputs], **params) == due


@pytest.mark.parametrize("op", VALID)
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8, np.int64])
def test_any_real_type_gives_what_float32_does(op, dtype):
    inputs, params = VALID[op]
    others = [array.astype(dtype) if array.dtype == F32 else array for array in inputs]
    for got, due in zip(run(op, others, **params), run(op, inputs, **params), strict=True):
        np.testing.assert_array_equal(got, due, strict=True)


BAD_SHAPES = [
    *((op, {0: DATA[0]}, "must have shape [N, C, H, W]") for op in (POOL, MXNET, TORCH, CROP)),
    (POOL, {1: zeros(7, 4)}, "rois must have shape [R, 5], but [7, 4] came"),
    (POOL, {1: zeros(7, 5, 1)}, "rois must have shape [R, 5, 1, 1]"),
    (MXNET, {1: zeros(7, 6)}, "rois must have shape [R, 5] or [R, 4]"),
    (MXNET, {1: zeros(7, 5, 1, 2)}, "but [7, 5, 1, 2] came"),
    (MXNET, {"position_sensitive": 1, "pooled_width": 5}, "a multiple of 10 channels, but 24 came"),
    (TORCH, {1: zeros(7, 4)}, "rois must have shape [R, 5]"),
    (TORCH, {1: zeros(7, 5, 1, 1)}, "rois must have shape [R, 5]"),
    (CROP, {1: ROIS}, "boxes must have shape [R, 4]"),
    (CROP, {2: [0]}, "box_index must have shape [7]"),
    (LEVELS, {0: zeros(5)}, "rois must have shape [R, 5] or [R, 4]"),
    (CONCAT, {1: DATA[0]}, "map0 must have shape [N, C, H, W]"),
    (CONCAT, {2: DATA[:1]}, "map1 must have shape [2, 24, H, W]"),
    (CONCAT, {4: DATA[:, :3], "dfp.roi_max_level": 2}, "map3 must have shape [2, 24, H, W]"),
    (DEFORM, {"output_dim": 4}, "data must have shape [N, 16, H, W]"),
    (DEFORM, {1: zeros(7, 4)}, "rois must have shape [R, 5]"),
    (DEFORM, {"part_size": 2}, "trans must have shape [7, 2K, 2, 2]"),
    *((DEFORM, {2: zeros(7, count, 3, 3)}, f"divides output_dim, 6, but {count} came") for count in (0, 3, 8)),
]
BAD_REQUESTS = [
    *((op, {name: 0}, f"{name} must be") for op in (POOL, MXNET, TORCH) for name in GRID),
    *(
        (op, {1: on_image(index)}, f"but {index} came")
        for op in (POOL, MXNET, TORCH, DEFORM)
        for index in (2.0, np.nan)
    ),
    *((op, {1: on_image(-1)}, "indices of input rois must be from 0 to 1") for op in (POOL, TORCH, DEFORM)),
    (TORCH, {0: zeros(0, 0, 4, 4)}, "an axis that is empty"),
    (TORCH, {0: DATA[:, :1], 1: ROIS[:1], "pooled_height": 2**20 + 1}, "the grid may have 1048576 rows and columns"),
    *((CROP, {name: 0}, f"{name} must be") for name in ("crop_h", "crop_w")),
    (CROP, {"method": 2}, "0 (bilinear) or 1 (nearest)"),
    *((CROP, {2: [index] * 7}, f"box_index must be from 0 to 1, but {index} came") for index in (-1, 2, 2**32)),
    *((LEVELS, {"roi_max_level": level}, "must span 1 to 32 levels") for level in (1, 34, 2**31 - 1)),
    (LEVELS, {"roi_canonical_scale": 0}, "roi_canonical_scale must be"),
    *((op, {0: F32([[0, 0, 1, 1], [5, 0, 1, 1]])}, "row 1 has -6") for op in (LEVELS, CONCAT)),
    *((CONCAT, {"dfp.roi_max_level": level}, "dfp.roi_max_level must span 1 to 4 levels") for level in (1, 6)),
    (CONCAT, {"ra": [LEVEL] * 3 + [LEVEL | {"pooled_width": 4}]}, "one pooled size, but 2 x 3, 2 x 3, 2 x 3, 2 x 4"),
    (CONCAT, {"ra": [LEVEL | {"pooled_width": 0}] * 4}, "ra.0.pooled_width must be"),
    (CONCAT, {"ra": [LEVEL] * 3 + [GRID]}, "missing: ra.3.spatial_scale"),
    (CONCAT, {0: on_image(2)}, "indices of input rois must be from 0 to 1"),
    (CONCAT, {4: None}, "takes 5 inputs"),
    *((DEFORM, {name: 0}, f"{name} must be") for name in ("output_dim", "group_size", "pooled_size")),
    *((DEFORM, {"sample_per_part": count}, "from 1 to 256") for count in (0, 257)),
    (DEFORM, {"part_size": -1}, "part_size must be"),
    (DEFORM, {2: None}, "unless no_trans is set"),
]
BAD_DTYPES = [(CROP, {2: zeros(7)}, "box_index must hold integers"), (POOL, {0: DATA > 0}, "but BOOL came")]


@pytest.mark.parametrize(
    ("cause", "op", "changes", "text"),
    [
        *((Cause.BAD_SHAPE, *case) for case in BAD_SHAPES),
        *((Cause.BAD_REQUEST, *case) for case in BAD_REQUESTS),
        *((Cause.BAD_DTYPE, *case) for case in BAD_DTYPES),
    ],
)
def test_refusals(cause, op, changes, text):
    inputs, params = changed(op, changes)
    with refused(cause, text):
        process(op, inputs, **params)


@pytest.mark.parametrize("op", [POOL, TORCH])
def test_a_few_regions_on_a_large_map_do_not_copy_it(op):
    inputs, params = changed(op, {0: zeros(2, 64, 300, 300)})
    process(op, inputs, **params)
    with memory_under(4):
        assert not process(op, inputs, **params)[0].any()


@pytest.mark.parametrize("op", [POOL, TORCH])
def test_the_taps_of_many_long_regions_are_not_all_held_at_once(op):
    inputs = [np.ones((1, 1, 4000, 1), F32), np.tile(F32([0, 0, 0, 0, 3999]), (2000, 1))]
    process(op, VALID[op][0], **GRID)
    with memory_under(30):
        np.testing.assert_allclose(process(op, inputs, **GRID)[0], 1, rtol=1e-4)


@pytest.mark.parametrize("channels", [5, 70])
def test_threads_do_not_change_the_result(channels):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((1, channels, 40, 40), F32), F32(rng.uniform(0, [1, 20, 20, 40, 40], (900, 5)))]
    alone, together = (process(TORCH, inputs, RunContext(threads=threads), **GRID)[0] for threads in (1, 3))
    np.testing.assert_array_equal(alone, together)
