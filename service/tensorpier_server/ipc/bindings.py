"""What the server and a worker tell each other about the resident tensors that the worker holds."""

from collections.abc import Hashable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Shape

# The key of the runner that returns its inputs, by which a tensor is read from a worker.
READ = "read"


class BoundInput(NamedTuple):
    """An input that is a resident tensor, which the worker keeps under `key`."""

    key: Hashable
    sent: bool  # its data comes with the batch, as the worker may not have it yet
    modified: bool
    lasting: bool  # the server leaves that data in place for as long as the tensor exists, so it needs no copy


class Keep(IntEnum):
    """Which results stay in the worker. The others go to the server, where they outlast it."""

    NONE = 0
    TENSORS = 1  # those that are on the torch backend's device
    ALL = 2  # a device op's, whatever the backend


class BindingSpec(NamedTuple):
    """Goes with a batch that reads resident tensors, or whose results may stay on the device."""

    inputs: Mapping[str, BoundInput]
    room: int  # the bytes that ops may spend on prepacked forms of them
    keep: Keep
    keep_under: int  # each result's key is this and its name
    returned: frozenset[str]  # the results that go to the server, whatever `keep` says


class BindingReport(NamedTuple):
    """Comes back from such a batch, whether or not it succeeded."""

    prepacked_bytes: Mapping[Hashable, int]  # for each of its resident inputs that the worker now holds
    kept: Mapping[str, tuple[Shape, np.dtype[Any]]]


class Drop(NamedTuple):
    """Tells a worker to free a resident tensor, or only its prepacked forms."""

    key: Hashable
    only_prepacked: bool = False


def lost_with_the_worker(tensor: str) -> OdlaError:
    return Cause.EVICTED.error(f"{tensor} was only on the device, and was lost with its worker; make it again")
