"""Gathering, selecting and scattering."""

from typing import Any

from tensorpier_server.ops.bmcpu.indexing.gather import Gather
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (Gather(),)
