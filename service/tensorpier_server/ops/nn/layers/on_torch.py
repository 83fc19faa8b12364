"""NNPACK's other layers on the torch backend."""

import torch

from tensorpier_server.ops.op import Compute

IMPLEMENTATIONS: dict[str, Compute[torch.Tensor]] = {}
