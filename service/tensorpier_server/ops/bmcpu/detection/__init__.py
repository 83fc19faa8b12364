"""Detection heads, proposals and box coding."""

from tensorpier_server.ops.bmcpu.detection.bbox_transform import BboxTransform
from tensorpier_server.ops.bmcpu.detection.paddle_box_coder import PaddleBoxCoder
from tensorpier_server.ops.bmcpu.detection.paddle_density_prior_box import PaddleDensityPriorBox
from tensorpier_server.ops.bmcpu.detection.paddle_yolo_box import PaddleYoloBox
from tensorpier_server.ops.bmcpu.detection.yolo import Yolo

DEFINITIONS = (
    Yolo(),
    BboxTransform(),
    PaddleYoloBox(),
    PaddleDensityPriorBox(),
    PaddleBoxCoder(),
)
