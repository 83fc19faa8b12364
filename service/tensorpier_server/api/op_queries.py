"""The questions about an op's outputs."""

from collections.abc import Sequence

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.op_call import OpCall, checked_shapes
from tensorpier.protocol.tensors import Shape
from tensorpier_server.api import rules
from tensorpier_server.engine.core import Core
from tensorpier_server.tenants.tenant import Caller


async def shapes(core: Core, asked: OpCall, given: Sequence[Sequence[int]], caller: Caller) -> list[Shape]:
    rules.limit_tensors(given)
    return await core.running.op_shapes(asked, checked_shapes(given), caller)


async def datatypes(core: Core, asked: OpCall, given: Sequence[str], caller: Caller) -> list[str]:
    rules.limit_tensors(given)
    dtypes = await core.running.op_dtypes(asked, [ElementType.named(datatype).dtype for datatype in given], caller)
    return [ElementType.of(dtype).name for dtype in dtypes]
