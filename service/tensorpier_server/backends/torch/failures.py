"""How the runners of torch's models read its exceptions."""

from collections.abc import Callable
from typing import Any

from tensorpier_server.devices.capture_mode import capture_lock

REFUSALS = (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError)
# A capture on any thread takes over the device's random generator. A random op meanwhile fails with these words.
_GENERATOR_IN_A_CAPTURE = "outside graph capture"
_LONGEST_REASON = 400


def first_line(failure: BaseException) -> str:
    return str(failure).strip().partition("\n")[0][:_LONGEST_REASON] or type(failure).__name__


def apart_from_captures(run: Callable[..., Any], *arguments: object) -> Any:
    """Calls `run`, and once more between captures if one of those got in its way."""
    try:
        return run(*arguments)
    except RuntimeError as failure:
        if _GENERATOR_IN_A_CAPTURE not in str(failure):
            raise
    with capture_lock:
        return run(*arguments)
