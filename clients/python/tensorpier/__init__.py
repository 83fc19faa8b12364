"""The Python SDK for a tensorpier server."""

from tensorpier._async_client import AsyncClient
from tensorpier._client import Client
from tensorpier._computations import AsyncComputation, Computation
from tensorpier._graphs import Graph, Value
from tensorpier._remote.modules import AsyncRemoteModule, RemoteModule
from tensorpier._resident import AsyncResidentTensor
from tensorpier._sequences import AsyncSequence, Sequence
from tensorpier._version import __version__
from tensorpier._xp.tensor import ResidentTensor
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import (
    DeadlineError,
    InvalidRequestError,
    NotFoundError,
    OdlaError,
    TooLargeError,
    UnavailableError,
)
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.statuses import InfiniStatus, OdlaStatus

__all__ = [
    "AsyncClient",
    "AsyncComputation",
    "AsyncRemoteModule",
    "AsyncResidentTensor",
    "AsyncSequence",
    "Client",
    "Computation",
    "DeadlineError",
    "ElementType",
    "Graph",
    "InfiniStatus",
    "InvalidRequestError",
    "NotFoundError",
    "OdlaError",
    "OdlaStatus",
    "RemoteModule",
    "Residency",
    "ResidentTensor",
    "Sequence",
    "TooLargeError",
    "UnavailableError",
    "Value",
    "__version__",
]
