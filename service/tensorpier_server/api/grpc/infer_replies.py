"""Replies of the Open Inference Protocol. Their tensors are copied once, where protobuf would copy them four times."""

from collections.abc import Container

from tensorpier.protocol import inference_pb as pb
from tensorpier.protocol import tensors
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.grpc.tensor_codec import check_size
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.engine.messages import Response
from tensorpier_server.tenants.tenant import Caller


class InferReply:
    """A `ModelInferResponse`, with its `raw_output_contents` kept beside it until it is sent."""

    def __init__(self, head: pb.ModelInferResponse, on_stream: bool) -> None:
        self._head = head
        self._on_stream = on_stream
        self._raw: list[Buffer] = []

    async def add_outputs(self, response: Response, caller: Caller, in_regions: Container[str]) -> None:
        outputs = response.outputs
        check_size({name: outputs[name] for name in outputs if name not in in_regions} if in_regions else outputs)
        for name, microseconds in rules.timing(response).items():
            self._head.parameters[name].int64_param = microseconds
        for name, array in outputs.items():
            element = rules.output_type(name, array, open_protocol=True)
            self._head.outputs.add(name=name, datatype=element.name, shape=array.shape)
            data: Buffer
            if name in in_regions:
                data = b""
            elif array.dtype.hasobject:
                data = await off_loop_if(array.nbytes > LOOP_BYTES, caller, tensors.to_raw, array)
            else:
                data = tensors.to_raw(array)
            self._raw += _field_head(pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, len(data)), data

    def SerializeToString(self) -> bytes:
        parts = [self._head.SerializeToString(), *self._raw]
        if self._on_stream:
            parts.insert(0, _field_head(pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, sum(map(len, parts))))
        return b"".join(parts)


def _field_head(number: int, size: int) -> bytearray:
    """The tag and length of a field of bytes, whose number is below 16."""
    head = bytearray([number << 3 | 2])
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return head
