"""What the server and a worker tell each other about the resident tensors that the worker holds."""

from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ipc.tensors import PackedTensor

# The key of the runner that returns its inputs, by which a tensor is read from a worker.
READ = "read"


class BoundInput(NamedTuple):
    """An input that is a resident tensor, which the worker keeps under `key`."""

    key: Hashable
    sent: bool  # its data comes with the batch, as the worker may not have it yet
    modified: bool
    lasting: bool  # the server leaves that data in place for as long as the tensor exists, so it needs no copy


class Keep(IntEnum):
    """Which results stay in the worker. The others go to the server."""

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
    backup_room: int = 0  # if it keeps or changes tensors: the bytes of backups that an accelerator's worker may hold
    repairs: bool = False  # it is the rerun of a write that a worker's death cut off


class Backup(NamedTuple):
    """The values of a worker's tensor in host memory that outlasts the worker: its arena, or this message.

    On the CPU, one in the arena is the tensor's own memory. The worker keeps it until it has reported a later version,
    or is told to drop the tensor.
    """

    key: Hashable
    version: int  # how many runs have changed the tensor
    data: PackedTensor | Array | None  # an array once it is opened; None if this version is only on the device


class BindingReport(NamedTuple):
    """Comes back from such a batch, whether or not it succeeded."""

    prepacked_bytes: Mapping[Hashable, int]  # for each of its resident inputs that the worker now holds
    kept: Mapping[str, tuple[Shape, np.dtype[Any]]]
    backups: Sequence[Backup]  # of those results, and of the inputs that it changed
    succeeded: bool


class Drop(NamedTuple):
    """Tells a worker to free a resident tensor, or only its prepacked forms."""

    key: Hashable
    only_prepacked: bool = False


def lost_with_the_worker(tensor: str) -> OdlaError:
    return Cause.EVICTED.error(f"{tensor} was only on the device, and was lost with its worker; make it again")
