"""Numbers that came as text or in a wider field: counted, then narrowed without silently changing them."""

import reprlib
from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, element_count


def require_values(label: str, shape: Sequence[int], given: int) -> None:
    count = element_count(label, shape)
    if given != count:
        raise Cause.BAD_SHAPE.error(f"{label} has shape {list(shape)}, which needs {count} values, but {given} came")


def narrow(label: str, element: ElementType, values: list[int] | list[float] | list[bool]) -> Array:
    """Floats are rounded. A value outside the type's range is refused."""
    dtype = element.dtype
    if dtype.kind in "iub":
        try:
            return np.array(values, dtype)
        except OverflowError:
            limits = np.iinfo(dtype)
            culprit = reprlib.repr(next(value for value in values if not limits.min <= value <= limits.max))
            raise Cause.BAD_REQUEST.error(
                f"{label} holds {culprit}, outside the range of {element.name}, {limits.min} to {limits.max}"
            ) from None
    wide = np.array(values, np.float64)
    with np.errstate(all="ignore"):
        rounded = wide.astype(dtype)
        finite = np.isfinite(rounded)
    if not finite.all() and (overflowed := wide[~finite & np.isfinite(wide)]).size:
        raise Cause.BAD_REQUEST.error(f"{label} holds {overflowed[0]}, outside the range of {element.name}")
    return rounded
