"""Each workload at ten times its size: how time and working memory grow."""

import statistics
import tracemalloc
from functools import partial

import numpy as np

from benchmarks.bmcpu.timing import turn_of
from benchmarks.bmcpu.workloads import WORKLOADS
from benchmarks.measuring import in_turns, print_header, print_row
from tensorpier_server import bmcpu

_FACTOR = 10


def along(axis):
    return lambda array: np.concatenate([array] * _FACTOR, axis)


def apart(axis, first_column=0):
    """Copies of boxes side by side, so that NMS keeps ten times as many."""

    def grow(array):
        step = np.zeros(array.shape[-1], np.float32)
        step[first_column:] = 2 * array.max()
        return np.concatenate([array + copy * step for copy in range(_FACTOR)], axis)

    return grow


def entry(position):
    """One number grows, in a tensor of sizes or limits, or in a param."""

    def grow(sizes):
        grown = np.array(sizes)
        grown.flat[position] *= _FACTOR
        return grown

    return grow


ROWS, SECOND, THIRD, FIRST_ENTRY = along(0), along(1), along(2), entry(0)

# For each op, how each of its first inputs grows, and the params whose first number does.
GROWTH = {
    "ssd_detection_output": ([SECOND, SECOND, THIRD], "top_k keep_top_k"),
    "anakin_detect_output": ([SECOND, SECOND, THIRD, SECOND, SECOND], "top_k keep_top_k"),
    "rpn": ([THIRD, THIRD, FIRST_ENTRY], "pre_nms_topn post_nms_topn"),
    "generate_proposals": ([THIRD, THIRD, FIRST_ENTRY], "rpn_pre_nms_topn rpn_post_nms_topn"),
    "yolov3_detection_output": ([THIRD] * 3, ""),
    "boxnms": ([apart(1, first_column=2)], "topk"),
    "non_max_suppression": ([apart(0), ROWS, FIRST_ENTRY], ""),
    "tensorflow_nms_v5": ([apart(0), ROWS, FIRST_ENTRY], ""),
    "onnx_nms": ([apart(1), THIRD, FIRST_ENTRY], ""),
    "box_with_nms_limit": ([ROWS, apart(0), FIRST_ENTRY], "detections_per_im"),
    "paddle_multiclass_nms": ([apart(1), THIRD], "nms_top_k keep_top_k"),
    "paddle_matrix_nms": ([apart(1), THIRD], "keep_top_k"),
    "collect_rpn_proposals": ([ROWS] * 10, "rpn_post_nms_topn"),
    "paddle_density_prior_box": ([THIRD, THIRD], ""),
    "paddle_box_coder": ([None, None, ROWS], ""),
    "deform_psroipooling": ([None, ROWS, ROWS], ""),
    "crop_and_resize": ([None, ROWS, ROWS], ""),
    "index_put": ([ROWS] * 3, ""),
    "tensor_scatter_op": ([ROWS] * 3, ""),
    "scatter_nd": ([ROWS, ROWS, FIRST_ENTRY], "shape"),
    "gathernd": ([None, SECOND], ""),
    "pytorch_index": ([None, ROWS, ROWS], ""),
    "embedding_bag": ([along(1)], "embedding_dim"),
    "reverse_sequence": ([SECOND, ROWS], ""),
    "where_squeeze_gather": ([ROWS] * 4, ""),
    "affine_grid_generator": ([ROWS, FIRST_ENTRY], ""),
    "affine_grid_sampler": ([ROWS, None, ROWS], ""),
    **dict.fromkeys(["deform_gather", "paddle_deform_conv"], ([ROWS] * 3, "")),
    **dict.fromkeys(["random_uniform", "random_uniform_int"], ([FIRST_ENTRY], "")),
    **dict.fromkeys(["gather", "roi_pooling", "roialign", "pytorch_roi_align"], ([None, ROWS], "")),
    **dict.fromkeys(["topk", "topk_ascending", "topk_mx"], ([along(-1)], "k")),
    **dict.fromkeys(["argsort", "sort_per_dim"], ([along(-1)], "")),
    **dict.fromkeys(
        ["bbox_transform", "paddle_yolo_box", "gathernd_tf", "gather_pt", "masked_select", "grid_sampler"],
        ([ROWS, ROWS], ""),
    ),
}


def grown(op, params, inputs):
    ways, names = GROWTH.get(op, ([ROWS], ""))
    larger = [way(array) if way else array for way, array in zip(ways, inputs, strict=False)]
    return params | {name: FIRST_ENTRY(params[name]).tolist() for name in names.split()}, larger + inputs[len(ways) :]


def run(rounds, seconds):
    print_header(
        "Ops at ten times the size. Working memory is beyond inputs and outputs, as a multiple of their bytes",
        *("op", "ms", "times as long", "working memory", "at ten times"),
    )
    slowdowns, memories = {}, {}
    with bmcpu.init() as executor:
        for op, workload in sorted(WORKLOADS.items()):
            sizes = [workload(), grown(op, *workload())]
            calls = [partial(executor.process, op, inputs, params) for params, inputs in sizes]
            small, large = map(statistics.median, in_turns([turn_of(call, seconds / 20) for call in calls], rounds))
            before, after = (_working_memory(call, inputs) for call, (_, inputs) in zip(calls, sizes, strict=True))
            slowdowns[op], memories[op] = large / small, after
            print_row(op, f"{large:.1f}", f"{large / small:.1f}", f"{before:.2f}", f"{after:.2f}")
    for what, figures in (("Times as long", slowdowns), ("Working memory", memories)):
        most = max(figures, key=figures.get)
        print(f"\n{what}: median {statistics.median(figures.values()):.2f}; the most is {most}, {figures[most]:.2f}")


def _working_memory(call, inputs):
    tracemalloc.start()
    outputs = call()
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (peak - left) / sum(array.nbytes for array in [*inputs, *outputs])
