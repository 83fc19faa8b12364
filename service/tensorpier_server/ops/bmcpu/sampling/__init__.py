"""Pooling, resizing and sampling of whole images."""

from typing import Any

from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = ()
