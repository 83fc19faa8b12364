"""The element types that torch has too."""

from typing import Any

import numpy as np
import torch

from tensorpier.protocol.element_types import ElementType

# torch has the same names as numpy and ml_dtypes.
TO_TORCH: dict[np.dtype[Any], torch.dtype] = {
    element.dtype: found
    for element in ElementType
    if isinstance(found := getattr(torch, element.dtype.name, None), torch.dtype)
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
