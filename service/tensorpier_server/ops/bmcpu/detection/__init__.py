"""Detection heads, proposals and box coding."""

from tensorpier_server.ops.bmcpu.detection.bbox_transform import BboxTransform
from tensorpier_server.ops.bmcpu.detection.collect_rpn_proposals import CollectRpnProposals
from tensorpier_server.ops.bmcpu.detection.generate_proposals import GenerateProposals
from tensorpier_server.ops.bmcpu.detection.paddle_box_coder import PaddleBoxCoder
from tensorpier_server.ops.bmcpu.detection.paddle_density_prior_box import PaddleDensityPriorBox
from tensorpier_server.ops.bmcpu.detection.paddle_yolo_box import PaddleYoloBox
from tensorpier_server.ops.bmcpu.detection.rpn import Rpn
from tensorpier_server.ops.bmcpu.detection.ssd import AnakinDetectOutput, SsdDetectionOutput
from tensorpier_server.ops.bmcpu.detection.yolo import Yolo
from tensorpier_server.ops.bmcpu.detection.yolov3 import Yolov3DetectionOutput

DEFINITIONS = (
    SsdDetectionOutput(),
    AnakinDetectOutput(),
    Rpn(),
    Yolo(),
    Yolov3DetectionOutput(),
    GenerateProposals(),
    BboxTransform(),
    CollectRpnProposals(),
    PaddleYoloBox(),
    PaddleDensityPriorBox(),
    PaddleBoxCoder(),
)
