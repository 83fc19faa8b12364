"""Gathering, selecting and scattering."""

from typing import Any

from tensorpier_server.ops.bmcpu.indexing.embedding import Embedding, EmbeddingBag
from tensorpier_server.ops.bmcpu.indexing.gather import Gather, GatherNd, GatherNdTf
from tensorpier_server.ops.bmcpu.indexing.gather_elements import GatherPt
from tensorpier_server.ops.bmcpu.indexing.masks import MaskedSelect, Where, WhereSqueezeGather
from tensorpier_server.ops.bmcpu.indexing.scatter import IndexPut, ScatterNd, TensorScatterOp
from tensorpier_server.ops.bmcpu.indexing.sequences import RepeatInterleave, ReverseSequence
from tensorpier_server.ops.bmcpu.indexing.subscripts import FullIndex, PytorchIndex
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (
    Gather(),
    GatherNd(),
    GatherNdTf(),
    GatherPt(),
    PytorchIndex(),
    FullIndex(),
    Embedding(),
    EmbeddingBag(),
    Where(),
    WhereSqueezeGather(),
    MaskedSelect(),
    IndexPut(),
    ScatterNd(),
    TensorScatterOp(),
    ReverseSequence(),
    RepeatInterleave(),
)
