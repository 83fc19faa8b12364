import numpy as np

from benchmarks.bmcpu.peers.onnx_node import node_call


def onnx_nms(params, inputs):
    boxes, scores, limit, *thresholds = inputs
    feeds = [boxes, scores, limit.astype(np.int64), *thresholds]
    centred = params.get("center_point_box", 0)
    return {"onnxruntime": node_call("NonMaxSuppression", feeds, [np.int64], center_point_box=centred)}


def non_max_suppression(params, inputs):
    boxes, scores, limit = inputs
    # ONNX suppresses only above its threshold, so the float just below this op's gives the same test.
    iou_threshold = np.nextafter(np.float32([params["iou_threshold"]]), np.float32(0))
    return onnx_nms(
        {}, [boxes[None], scores[None, None], limit, iou_threshold, np.float32([params["score_threshold"]])]
    )


PEERS = {peer.__name__: peer for peer in (non_max_suppression, onnx_nms)}
