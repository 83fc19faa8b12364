"""How firmly the server holds a resident tensor. The classes follow Ascend's L2 cache modes."""

from enum import StrEnum
from typing import Self

from tensorpier.protocol.errors import Cause, quoted

MAX_RENEWALS = 4096  # ids in one call


class Residency(StrEnum):
    """A resident tensor's eviction priority."""

    PERSISTENT = "persistent"
    """Never evicted."""
    LAST_VICTIM = "last_victim"
    """Evicted only when first victims and idle models do not free enough."""
    FIRST_VICTIM = "first_victim"
    """Evicted before anything else."""
    NOT_KEPT = "not_kept"
    """Dropped once one call has read it."""

    @classmethod
    def named(cls, name: str) -> Self:
        try:
            return cls(name.strip().lower().replace("-", "_").replace(" ", "_"))
        except ValueError:
            raise Cause.BAD_REQUEST.error(
                f"unknown residency {quoted(name)}; the choices are {', '.join(cls)}"
            ) from None
