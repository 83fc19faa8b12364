"""The status codes and device types of ODLA and InfiniCore, with their own numbers."""

from enum import IntEnum


class OdlaStatus(IntEnum):
    """The outcome of a call. Every reply names one."""

    SUCCESS = 0
    DL_ERROR = 1
    FILE_NOT_EXIST = 2
    INVALID_PARAM = 3
    MEM_ERROR = 4
    UNSUPPORTED_DATATYPE = 5
    UNSUPPORTED_DEVICE_TYPE = 6
    UNSUPPORTED_OP = 7
    TIMEOUT = 8
    INTERNAL_LOGIC_ERR = 9
    RECOVERABLE_ERR = 10
    PARTITION_RESET = 11
    FULL_RESET = 12
    UNRECOVERABLE_ERR = 13
    FAILURE = 14

    @property
    def wire_name(self) -> str:
        return f"ODLA_{self.name}"


class InfiniStatus(IntEnum):
    """A finer reason for a failure, which tells a bad shape from a bad param, for example."""

    SUCCESS = 0
    INTERNAL_ERROR = 1
    NOT_IMPLEMENTED = 2
    BAD_PARAM = 3
    NULL_POINTER = 4
    DEVICE_TYPE_NOT_SUPPORTED = 5
    DEVICE_NOT_FOUND = 6
    DEVICE_NOT_INITIALIZED = 7
    DEVICE_ARCHITECTURE_NOT_SUPPORTED = 8
    BAD_TENSOR_DTYPE = 10
    BAD_TENSOR_SHAPE = 11
    BAD_TENSOR_STRIDES = 12
    INSUFFICIENT_WORKSPACE = 13

    @property
    def wire_name(self) -> str:
        return f"INFINI_STATUS_{self.name}"


class InfiniDevice(IntEnum):
    """InfiniCore's device types, with its numbers."""

    CPU = 0
    NVIDIA = 1
    CAMBRICON = 2
    ASCEND = 3
    METAX = 4
    MOORE = 5
    ILUVATAR = 6
    KUNLUN = 7
    HYGON = 8
    QY = 9
    ALI = 10
