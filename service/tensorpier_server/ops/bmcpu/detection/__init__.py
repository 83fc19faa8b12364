"""Detection heads, proposals and box coding."""

from typing import Any

from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = ()
