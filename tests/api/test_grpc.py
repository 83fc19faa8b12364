"""What only gRPC has: typed contents, trailing metadata, health and reflection."""

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tensorpier import ElementType
from tensorpier.protocol import accelerator_pb, inference_pb


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address("grpc")) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def typed(datatype, shape, raw=(), **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(
        model_name=f"identity_{datatype.lower()}", inputs=[tensor], raw_input_contents=raw
    )


def status_of(call):
    return dict(call.trailing_metadata())["odla-status"]


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
        ("UINT64", "uint64_contents", [2**64 - 1]),
        ("FP32", "fp32_contents", list(range(50_000))),
        ("FP64", "fp64_contents", [0.1, float("inf")]),
        ("FP32", "fp32_contents", []),
    ],
)
def test_typed_contents_are_answered_raw(stub, datatype, field, values):
    reply, call = stub.ModelInfer.with_call(typed(datatype, [len(values)], **{field: values}))
    (raw,) = reply.raw_output_contents
    assert np.frombuffer(raw, ElementType[datatype].dtype).tolist() == values
    assert status_of(call) == "ODLA_SUCCESS"


@pytest.mark.parametrize(
    ("message", "phrase"),
    [
        (typed("FP32", [2, 3], fp32_contents=[1] * 5), "6 values, but 5 came"),
        (typed("UINT8", [1], uint_contents=[300]), "300"),
        (typed("FP16", [1], fp32_contents=[1]), "raw_input_contents"),
        (typed("FP32", [1], int_contents=[1]), "goes in fp32_contents"),
        (typed("FP32", [1], raw=[b"1234"], fp32_contents=[1]), "not both"),
        (typed("FP32", [1], raw=[b"1234", b"5678"]), "2 raw_input_contents"),
        (typed("BYTES", [59], bytes_contents=[b"s" * 59]), "counts strings"),
        (typed("BYTES", [1], raw=[b"\xff\0\0\0ab"]), "runs past"),
    ],
    ids=range(8),
)
def test_bad_contents(stub, message, phrase):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(message)
    assert (caught.value.code(), status_of(caught.value)) == (grpc.StatusCode.INVALID_ARGUMENT, "ODLA_INVALID_PARAM")
    assert phrase in caught.value.details()


@pytest.mark.parametrize(
    ("method", "message", "code", "status"),
    [
        ("/inference.GRPCInferenceService/ModelInfer", b"\xff\xff", "INVALID_ARGUMENT", "ODLA_INVALID_PARAM"),
        ("/no.Such/Method", b"", "UNIMPLEMENTED", "ODLA_UNSUPPORTED_OP"),
    ],
)
def test_calls_that_reach_no_method_have_a_status(channel, method, message, code, status):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(method)(message)
    assert (caught.value.code().name, status_of(caught.value)) == (code, status)


def test_every_declared_method_is_served_with_a_status(channel):
    for file in (inference_pb.DESCRIPTOR, accelerator_pb.DESCRIPTOR):
        (service,) = file.services_by_name.values()
        for method in service.methods:
            call = channel.unary_unary(f"/{service.full_name}/{method.name}").future(b"")
            assert call.code().name in ("OK", "NOT_FOUND", "INVALID_ARGUMENT"), method.name
            assert status_of(call).startswith("ODLA_")


def test_kserves_field_for_the_model_name(stub):
    with pytest.raises(grpc.RpcError, match="unknown model: 'named-in-field-1'"):
        stub.RepositoryModelUnload(service_pb2.RepositoryModelUnloadRequest(repository_name="named-in-field-1"))


def test_health(channel):
    health = health_pb2_grpc.HealthStub(channel)
    for service in ("", "inference.GRPCInferenceService"):
        reply, call = health.Check.with_call(health_pb2.HealthCheckRequest(service=service))
        assert (reply.status, status_of(call)) == (reply.SERVING, "ODLA_SUCCESS")
    assert health.Check.future(health_pb2.HealthCheckRequest(service="other")).code() == grpc.StatusCode.NOT_FOUND


def test_reflection(channel):
    questions = [
        reflection_pb2.ServerReflectionRequest(list_services=""),
        reflection_pb2.ServerReflectionRequest(file_containing_symbol="tensorpier.v1.Accelerator"),
        reflection_pb2.ServerReflectionRequest(file_containing_symbol="inference.GRPCInferenceService"),
    ]
    call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(questions))
    listing, *files = call
    names = {service.name for service in listing.list_services_response.service}
    assert {"tensorpier.v1.Accelerator", "inference.GRPCInferenceService", "grpc.health.v1.Health"} <= names
    encoded = [file.file_descriptor_response.file_descriptor_proto[0] for file in files]
    assert [descriptor_pb2.FileDescriptorProto.FromString(file).package for file in encoded] == [
        "tensorpier.v1",
        "inference",
    ]
    assert status_of(call) == "ODLA_SUCCESS"


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16383, 16384, 2**21])
def test_a_reply_is_what_protobuf_would_write_at_each_width_of_a_length(stub, size):
    data = np.random.default_rng(size).bytes(size)
    request = typed("UINT8", [size], raw=[data])
    [streamed] = stub.ModelStreamInfer(iter([request]))
    for reply in (stub.ModelInfer(request), streamed.infer_response):
        assert reply.raw_output_contents[:] == [data]
        assert reply.outputs[0].shape[:] == [size]
