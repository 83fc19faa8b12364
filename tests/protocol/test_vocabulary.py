"""The names and numbers borrowed from ODLA and InfiniCore."""

import pickle

import numpy as np
import pytest

import tensorpier
from tensorpier._calls import reported_error
from tensorpier.protocol import ElementType, InfiniDevice, InfiniDtype, InfiniStatus, OdlaElementType, OdlaStatus
from tensorpier.protocol.errors import Cause

IN_ORDER = {
    OdlaStatus: """SUCCESS DL_ERROR FILE_NOT_EXIST INVALID_PARAM MEM_ERROR UNSUPPORTED_DATATYPE UNSUPPORTED_DEVICE_TYPE
        UNSUPPORTED_OP TIMEOUT INTERNAL_LOGIC_ERR RECOVERABLE_ERR PARTITION_RESET FULL_RESET UNRECOVERABLE_ERR
        FAILURE""",
    InfiniStatus: """SUCCESS INTERNAL_ERROR NOT_IMPLEMENTED BAD_PARAM NULL_POINTER DEVICE_TYPE_NOT_SUPPORTED
        DEVICE_NOT_FOUND DEVICE_NOT_INITIALIZED DEVICE_ARCHITECTURE_NOT_SUPPORTED - BAD_TENSOR_DTYPE BAD_TENSOR_SHAPE
        BAD_TENSOR_STRIDES INSUFFICIENT_WORKSPACE""",
    InfiniDevice: "CPU NVIDIA CAMBRICON ASCEND METAX MOORE ILUVATAR KUNLUN HYGON QY ALI",
    InfiniDtype: "INVALID BYTE BOOL I8 I16 I32 I64 U8 U16 U32 U64 F8 F16 F32 F64 C16 C32 C64 C128 BF16",
    OdlaElementType: """INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 QINT8 QINT16 QINT32 QINT64 QUINT8 QUINT16
        QUINT32 QUINT64 FLOAT16 BFLOAT16 FLOAT32 FLOAT64 BOOL STRING""",
}


@pytest.mark.parametrize("numbering", IN_ORDER)
def test_numbers(numbering):
    expected = {name: number for number, name in enumerate(IN_ORDER[numbering].split()) if name != "-"}
    assert {member.name: member.value for member in numbering} == expected


def test_every_type_of_either_list_has_a_wire_type_of_its_size():
    odla = [ElementType.named(f"ODLA_{member.name}") for member in OdlaElementType]
    infini = [ElementType.named(f"INFINI_DTYPE_{member.name}") for member in InfiniDtype if member]
    assert [element.dtype.itemsize for element in odla[:-1]] == [1, 2, 4, 8] * 4 + [2, 2, 4, 8, 4]
    assert odla[-1] is ElementType.BYTES
    assert [element.dtype.itemsize for element in infini] == [1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 16, 2]
    assert [ElementType.of(element.dtype) for element in ElementType] == list(ElementType)


def test_a_dtype_that_has_no_wire_type():
    with pytest.raises(tensorpier.InvalidRequestError, match="datetime64"):
        ElementType.of(np.dtype("datetime64[s]"))


def test_every_failing_status_has_a_cause_and_only_one_is_retryable():
    assert {cause.status for cause in Cause} == set(OdlaStatus) - {OdlaStatus.SUCCESS}
    assert {cause.status for cause in Cause if cause.retryable} == {OdlaStatus.RECOVERABLE_ERR}


@pytest.mark.parametrize("cause", Cause, ids=lambda cause: cause.name)
def test_an_error_survives_the_wire_and_a_pickle(cause):
    sent = cause.error("why")
    names = sent.status.wire_name, sent.infini_status.wire_name
    arrivals = [reported_error(*names, code, "why") for code in (cause.http_code, cause.grpc_code)]
    for got in [*arrivals, pickle.loads(pickle.dumps(sent))]:
        # gRPC has one code for a size limit and a quota, and HTTP one for a bad request and a taken name.
        assert got.cause is cause or (got, cause, got.cause) in [
            (arrivals[1], Cause.OVER_QUOTA, Cause.TOO_LARGE),
            (arrivals[0], Cause.ALREADY_EXISTS, Cause.BAD_REQUEST),
        ]
        assert (type(got), str(got)) == (type(sent), "why")
