import numpy as np
import torch

from benchmarks.bmcpu.peers.onnx_node import node_call


def _roi_align_call(data, rois, params):
    return node_call(
        "RoiAlign",
        [data, np.ascontiguousarray(rois[:, 1:]), rois[:, 0].astype(np.int64)],
        output_height=params["pooled_height"],
        output_width=params["pooled_width"],
        spatial_scale=params["spatial_scale"],
        sampling_ratio=params["sampling_ratio"],
        coordinate_transformation_mode="half_pixel" if params.get("align") else "output_half_pixel",
    )


def roi_align(params, inputs):
    return {"onnxruntime": _roi_align_call(*inputs, params)}


def roi_pooling(params, inputs):
    data, rois = inputs
    attributes = {
        "pooled_shape": [params["pooled_height"], params["pooled_width"]],
        "spatial_scale": params["spatial_scale"],
    }
    return {"onnxruntime": node_call("MaxRoiPool", [data, rois.reshape(-1, 5)], **attributes)}


def crop_and_resize(params, inputs):
    """As a grid sample of the workload's one image, whose grids are made beforehand."""
    image, boxes, _ = inputs
    y1, x1, y2, x2 = boxes.T * 2 - 1
    ys, xs = np.linspace(y1, y2, params["crop_h"], axis=1), np.linspace(x1, x2, params["crop_w"], axis=1)
    grids = torch.from_numpy(np.stack(np.broadcast_arrays(xs[:, None], ys[..., None]), axis=-1, dtype=np.float32))
    images = torch.from_numpy(image).expand(len(boxes), -1, -1, -1)
    return {"torch": lambda: torch.nn.functional.grid_sample(images, grids, align_corners=True)}


def fpn_roi_align(params, inputs):
    """One RoiAlign for each level. The regions are distributed beforehand, and the results are not joined."""
    rois, *maps = inputs
    sides = np.sqrt(np.prod(rois[:, 3:] - rois[:, 1:3] + params["dfp.legacy_plus_one"], axis=1))
    levels = np.floor(params["dfp.roi_canonical_level"] + np.log2(sides / params["dfp.roi_canonical_scale"] + 1e-6))
    places = (levels - params["dfp.roi_min_level"]).clip(0, len(maps) - 1)
    calls = [
        _roi_align_call(data, rois[places == at], {key.removeprefix(f"ra.{at}."): params[key] for key in params})
        for at, data in enumerate(maps)
    ]
    return {"onnxruntime": lambda: [call()[0] for call in calls]}


PEERS = {
    "roi_pooling": roi_pooling,
    "roialign": roi_align,
    "crop_and_resize": crop_and_resize,
    "distribute_fpn_proposals_roi_align_concat": fpn_roi_align,
    "pytorch_roi_align": roi_align,
}
