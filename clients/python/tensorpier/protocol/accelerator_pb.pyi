from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tensor(_message.Message):
    __slots__ = ("name", "datatype", "shape", "data", "resident", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATATYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    datatype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    resident: str
    size: int
    def __init__(self, name: _Optional[str] = ..., datatype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., resident: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class ById(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("version", "ready", "reason", "device", "worker_restarts", "queued")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WORKER_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    version: str
    ready: bool
    reason: str
    device: str
    worker_restarts: int
    queued: int
    def __init__(self, version: _Optional[str] = ..., ready: _Optional[bool] = ..., reason: _Optional[str] = ..., device: _Optional[str] = ..., worker_restarts: _Optional[int] = ..., queued: _Optional[int] = ...) -> None: ...

class ListDevicesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDevicesResponse(_message.Message):
    __slots__ = ("devices", "absent", "torch_version", "cpu", "in_use")
    class Present(_message.Message):
        __slots__ = ("name", "type", "number", "model", "memory_bytes", "torch_device")
        NAME_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        TORCH_DEVICE_FIELD_NUMBER: _ClassVar[int]
        name: str
        type: str
        number: int
        model: str
        memory_bytes: int
        torch_device: str
        def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., number: _Optional[int] = ..., model: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., torch_device: _Optional[str] = ...) -> None: ...
    class Absent(_message.Message):
        __slots__ = ("type", "number", "reason")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        type: str
        number: int
        reason: str
        def __init__(self, type: _Optional[str] = ..., number: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...
    class Cache(_message.Message):
        __slots__ = ("level", "size", "associativity", "threads", "inclusive")
        LEVEL_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        ASSOCIATIVITY_FIELD_NUMBER: _ClassVar[int]
        THREADS_FIELD_NUMBER: _ClassVar[int]
        INCLUSIVE_FIELD_NUMBER: _ClassVar[int]
        level: int
        size: int
        associativity: int
        threads: int
        inclusive: bool
        def __init__(self, level: _Optional[int] = ..., size: _Optional[int] = ..., associativity: _Optional[int] = ..., threads: _Optional[int] = ..., inclusive: _Optional[bool] = ...) -> None: ...
    class Blocking(_message.Message):
        __slots__ = ("l1", "l2", "l3", "l4")
        L1_FIELD_NUMBER: _ClassVar[int]
        L2_FIELD_NUMBER: _ClassVar[int]
        L3_FIELD_NUMBER: _ClassVar[int]
        L4_FIELD_NUMBER: _ClassVar[int]
        l1: int
        l2: int
        l3: int
        l4: int
        def __init__(self, l1: _Optional[int] = ..., l2: _Optional[int] = ..., l3: _Optional[int] = ..., l4: _Optional[int] = ...) -> None: ...
    class Cpu(_message.Message):
        __slots__ = ("threads", "instruction_sets", "simd_width", "caches", "caches_assumed", "blocking", "kernels")
        class KernelsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        THREADS_FIELD_NUMBER: _ClassVar[int]
        INSTRUCTION_SETS_FIELD_NUMBER: _ClassVar[int]
        SIMD_WIDTH_FIELD_NUMBER: _ClassVar[int]
        CACHES_FIELD_NUMBER: _ClassVar[int]
        CACHES_ASSUMED_FIELD_NUMBER: _ClassVar[int]
        BLOCKING_FIELD_NUMBER: _ClassVar[int]
        KERNELS_FIELD_NUMBER: _ClassVar[int]
        threads: int
        instruction_sets: _containers.RepeatedScalarFieldContainer[str]
        simd_width: int
        caches: _containers.RepeatedCompositeFieldContainer[ListDevicesResponse.Cache]
        caches_assumed: bool
        blocking: ListDevicesResponse.Blocking
        kernels: _containers.ScalarMap[str, str]
        def __init__(self, threads: _Optional[int] = ..., instruction_sets: _Optional[_Iterable[str]] = ..., simd_width: _Optional[int] = ..., caches: _Optional[_Iterable[_Union[ListDevicesResponse.Cache, _Mapping]]] = ..., caches_assumed: _Optional[bool] = ..., blocking: _Optional[_Union[ListDevicesResponse.Blocking, _Mapping]] = ..., kernels: _Optional[_Mapping[str, str]] = ...) -> None: ...
    class InUse(_message.Message):
        __slots__ = ("name", "host", "ready", "threads", "memory_budget", "memory_used", "device_seconds", "worker_restarts")
        NAME_FIELD_NUMBER: _ClassVar[int]
        HOST_FIELD_NUMBER: _ClassVar[int]
        READY_FIELD_NUMBER: _ClassVar[int]
        THREADS_FIELD_NUMBER: _ClassVar[int]
        MEMORY_BUDGET_FIELD_NUMBER: _ClassVar[int]
        MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
        DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        WORKER_RESTARTS_FIELD_NUMBER: _ClassVar[int]
        name: str
        host: bool
        ready: bool
        threads: int
        memory_budget: int
        memory_used: int
        device_seconds: float
        worker_restarts: int
        def __init__(self, name: _Optional[str] = ..., host: _Optional[bool] = ..., ready: _Optional[bool] = ..., threads: _Optional[int] = ..., memory_budget: _Optional[int] = ..., memory_used: _Optional[int] = ..., device_seconds: _Optional[float] = ..., worker_restarts: _Optional[int] = ...) -> None: ...
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    TORCH_VERSION_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[ListDevicesResponse.Present]
    absent: _containers.RepeatedCompositeFieldContainer[ListDevicesResponse.Absent]
    torch_version: str
    cpu: ListDevicesResponse.Cpu
    in_use: _containers.RepeatedCompositeFieldContainer[ListDevicesResponse.InUse]
    def __init__(self, devices: _Optional[_Iterable[_Union[ListDevicesResponse.Present, _Mapping]]] = ..., absent: _Optional[_Iterable[_Union[ListDevicesResponse.Absent, _Mapping]]] = ..., torch_version: _Optional[str] = ..., cpu: _Optional[_Union[ListDevicesResponse.Cpu, _Mapping]] = ..., in_use: _Optional[_Iterable[_Union[ListDevicesResponse.InUse, _Mapping]]] = ...) -> None: ...

class InferRequest(_message.Message):
    __slots__ = ("model_name", "model_version", "inputs", "outputs", "priority", "keep", "stacked", "parameters_json", "id")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    STACKED_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_JSON_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    model_version: str
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    priority: int
    keep: str
    stacked: int
    parameters_json: str
    id: str
    def __init__(self, model_name: _Optional[str] = ..., model_version: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ..., priority: _Optional[int] = ..., keep: _Optional[str] = ..., stacked: _Optional[int] = ..., parameters_json: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class OpRequest(_message.Message):
    __slots__ = ("op", "inputs", "params_json", "param_struct", "priority", "keep")
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_JSON_FIELD_NUMBER: _ClassVar[int]
    PARAM_STRUCT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    op: str
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    params_json: str
    param_struct: bytes
    priority: int
    keep: str
    def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., params_json: _Optional[str] = ..., param_struct: _Optional[bytes] = ..., priority: _Optional[int] = ..., keep: _Optional[str] = ...) -> None: ...

class TensorsResponse(_message.Message):
    __slots__ = ("outputs", "queue_time_us", "device_time_us", "lease_seconds", "stackable", "request_id")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_TIME_US_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TIME_US_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STACKABLE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    queue_time_us: int
    device_time_us: int
    lease_seconds: float
    stackable: int
    request_id: str
    def __init__(self, outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., queue_time_us: _Optional[int] = ..., device_time_us: _Optional[int] = ..., lease_seconds: _Optional[float] = ..., stackable: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class TensorCall(_message.Message):
    __slots__ = ("infer", "run_op", "put", "read", "timeout_seconds", "headers")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    INFER_FIELD_NUMBER: _ClassVar[int]
    RUN_OP_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    infer: InferRequest
    run_op: OpRequest
    put: PutTensorsRequest
    read: ById
    timeout_seconds: float
    headers: _containers.ScalarMap[str, str]
    def __init__(self, infer: _Optional[_Union[InferRequest, _Mapping]] = ..., run_op: _Optional[_Union[OpRequest, _Mapping]] = ..., put: _Optional[_Union[PutTensorsRequest, _Mapping]] = ..., read: _Optional[_Union[ById, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., headers: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("error", "odla_status", "infini_status", "http_code", "request_id", "retry_after_ms")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ODLA_STATUS_FIELD_NUMBER: _ClassVar[int]
    INFINI_STATUS_FIELD_NUMBER: _ClassVar[int]
    HTTP_CODE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_MS_FIELD_NUMBER: _ClassVar[int]
    error: str
    odla_status: str
    infini_status: str
    http_code: int
    request_id: str
    retry_after_ms: int
    def __init__(self, error: _Optional[str] = ..., odla_status: _Optional[str] = ..., infini_status: _Optional[str] = ..., http_code: _Optional[int] = ..., request_id: _Optional[str] = ..., retry_after_ms: _Optional[int] = ...) -> None: ...

class TensorReply(_message.Message):
    __slots__ = ("tensors", "failure")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    tensors: TensorsResponse
    failure: Failure
    def __init__(self, tensors: _Optional[_Union[TensorsResponse, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class PipelineRequest(_message.Message):
    __slots__ = ("calls", "timeout_seconds", "split_replies")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_REPLIES_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedScalarFieldContainer[bytes]
    timeout_seconds: float
    split_replies: bool
    def __init__(self, calls: _Optional[_Iterable[bytes]] = ..., timeout_seconds: _Optional[float] = ..., split_replies: _Optional[bool] = ...) -> None: ...

class PipelineResponse(_message.Message):
    __slots__ = ("replies", "part")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedScalarFieldContainer[bytes]
    part: bytes
    def __init__(self, replies: _Optional[_Iterable[bytes]] = ..., part: _Optional[bytes] = ...) -> None: ...

class TransferRequest(_message.Message):
    __slots__ = ("call", "chunk")
    CALL_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    call: TensorCall
    chunk: bytes
    def __init__(self, call: _Optional[_Union[TensorCall, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class TransferResponse(_message.Message):
    __slots__ = ("tensors", "chunk")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    tensors: TensorsResponse
    chunk: bytes
    def __init__(self, tensors: _Optional[_Union[TensorsResponse, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class OfferLocalRequest(_message.Message):
    __slots__ = ("host",)
    HOST_FIELD_NUMBER: _ClassVar[int]
    host: str
    def __init__(self, host: _Optional[str] = ...) -> None: ...

class OfferLocalResponse(_message.Message):
    __slots__ = ("socket", "ticket", "proof")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: str
    proof: str
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[str] = ..., proof: _Optional[str] = ...) -> None: ...

class ListOpsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListOpsResponse(_message.Message):
    __slots__ = ("ops",)
    class Op(_message.Message):
        __slots__ = ("name", "schema_json")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SCHEMA_JSON_FIELD_NUMBER: _ClassVar[int]
        name: str
        schema_json: str
        def __init__(self, name: _Optional[str] = ..., schema_json: _Optional[str] = ...) -> None: ...
    OPS_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[ListOpsResponse.Op]
    def __init__(self, ops: _Optional[_Iterable[_Union[ListOpsResponse.Op, _Mapping]]] = ...) -> None: ...

class OpShapesResponse(_message.Message):
    __slots__ = ("shapes",)
    class Shape(_message.Message):
        __slots__ = ("dims",)
        DIMS_FIELD_NUMBER: _ClassVar[int]
        dims: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, dims: _Optional[_Iterable[int]] = ...) -> None: ...
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    shapes: _containers.RepeatedCompositeFieldContainer[OpShapesResponse.Shape]
    def __init__(self, shapes: _Optional[_Iterable[_Union[OpShapesResponse.Shape, _Mapping]]] = ...) -> None: ...

class OpDtypesResponse(_message.Message):
    __slots__ = ("datatypes",)
    DATATYPES_FIELD_NUMBER: _ClassVar[int]
    datatypes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, datatypes: _Optional[_Iterable[str]] = ...) -> None: ...

class PutTensorsRequest(_message.Message):
    __slots__ = ("inputs", "keep")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    keep: str
    def __init__(self, inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., keep: _Optional[str] = ...) -> None: ...

class RenewTensorsRequest(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class RenewTensorsResponse(_message.Message):
    __slots__ = ("lease_seconds", "gone")
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    lease_seconds: float
    gone: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lease_seconds: _Optional[float] = ..., gone: _Optional[_Iterable[str]] = ...) -> None: ...

class CreateComputationRequest(_message.Message):
    __slots__ = ("computation_json", "constants")
    COMPUTATION_JSON_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    computation_json: str
    constants: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, computation_json: _Optional[str] = ..., constants: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class CreateComputationResponse(_message.Message):
    __slots__ = ("id", "lease_seconds", "inputs", "outputs", "changed")
    class Spec(_message.Message):
        __slots__ = ("name", "datatype", "shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DATATYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        datatype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., datatype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    id: str
    lease_seconds: float
    inputs: _containers.RepeatedCompositeFieldContainer[CreateComputationResponse.Spec]
    outputs: _containers.RepeatedCompositeFieldContainer[CreateComputationResponse.Spec]
    changed: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., inputs: _Optional[_Iterable[_Union[CreateComputationResponse.Spec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[CreateComputationResponse.Spec, _Mapping]]] = ..., changed: _Optional[_Iterable[str]] = ...) -> None: ...

class BeginUploadRequest(_message.Message):
    __slots__ = ("name", "files")
    class File(_message.Message):
        __slots__ = ("path", "size")
        PATH_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        path: str
        size: int
        def __init__(self, path: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: _containers.RepeatedCompositeFieldContainer[BeginUploadRequest.File]
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Iterable[_Union[BeginUploadRequest.File, _Mapping]]] = ...) -> None: ...

class BeginUploadResponse(_message.Message):
    __slots__ = ("id", "chunk_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    chunk_bytes: int
    def __init__(self, id: _Optional[str] = ..., chunk_bytes: _Optional[int] = ...) -> None: ...

class WriteUploadRequest(_message.Message):
    __slots__ = ("id", "file", "offset", "data")
    ID_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    id: str
    file: int
    offset: int
    data: bytes
    def __init__(self, id: _Optional[str] = ..., file: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class OverviewRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OverviewResponse(_message.Message):
    __slots__ = ("overview_json",)
    OVERVIEW_JSON_FIELD_NUMBER: _ClassVar[int]
    overview_json: str
    def __init__(self, overview_json: _Optional[str] = ...) -> None: ...

class PinModelRequest(_message.Message):
    __slots__ = ("model_name", "model_version")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    model_version: str
    def __init__(self, model_name: _Optional[str] = ..., model_version: _Optional[str] = ...) -> None: ...

class UnpinModelRequest(_message.Message):
    __slots__ = ("model_name",)
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    def __init__(self, model_name: _Optional[str] = ...) -> None: ...

class UsageRequest(_message.Message):
    __slots__ = ("since", "until")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    since: str
    until: str
    def __init__(self, since: _Optional[str] = ..., until: _Optional[str] = ...) -> None: ...

class UsageResponse(_message.Message):
    __slots__ = ("tenants",)
    class Model(_message.Message):
        __slots__ = ("model", "kind", "requests", "failures", "device_seconds", "queue_seconds", "prompt_tokens", "generated_tokens")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        REQUESTS_FIELD_NUMBER: _ClassVar[int]
        FAILURES_FIELD_NUMBER: _ClassVar[int]
        DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
        GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        model: str
        kind: str
        requests: int
        failures: int
        device_seconds: float
        queue_seconds: float
        prompt_tokens: int
        generated_tokens: int
        def __init__(self, model: _Optional[str] = ..., kind: _Optional[str] = ..., requests: _Optional[int] = ..., failures: _Optional[int] = ..., device_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ...) -> None: ...
    class Tenant(_message.Message):
        __slots__ = ("tenant", "weight", "requests", "failures", "device_seconds", "queue_seconds", "queued", "memory_bytes", "memory_quota", "tensors", "uploads", "quarantined", "prompt_tokens", "generated_tokens", "since", "until", "models")
        TENANT_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_FIELD_NUMBER: _ClassVar[int]
        REQUESTS_FIELD_NUMBER: _ClassVar[int]
        FAILURES_FIELD_NUMBER: _ClassVar[int]
        DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        QUEUED_FIELD_NUMBER: _ClassVar[int]
        MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        MEMORY_QUOTA_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        UPLOADS_FIELD_NUMBER: _ClassVar[int]
        QUARANTINED_FIELD_NUMBER: _ClassVar[int]
        PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
        GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        SINCE_FIELD_NUMBER: _ClassVar[int]
        UNTIL_FIELD_NUMBER: _ClassVar[int]
        MODELS_FIELD_NUMBER: _ClassVar[int]
        tenant: str
        weight: float
        requests: int
        failures: int
        device_seconds: float
        queue_seconds: float
        queued: int
        memory_bytes: int
        memory_quota: int
        tensors: int
        uploads: _containers.RepeatedScalarFieldContainer[str]
        quarantined: _containers.RepeatedScalarFieldContainer[str]
        prompt_tokens: int
        generated_tokens: int
        since: str
        until: str
        models: _containers.RepeatedCompositeFieldContainer[UsageResponse.Model]
        def __init__(self, tenant: _Optional[str] = ..., weight: _Optional[float] = ..., requests: _Optional[int] = ..., failures: _Optional[int] = ..., device_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., queued: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., memory_quota: _Optional[int] = ..., tensors: _Optional[int] = ..., uploads: _Optional[_Iterable[str]] = ..., quarantined: _Optional[_Iterable[str]] = ..., prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., since: _Optional[str] = ..., until: _Optional[str] = ..., models: _Optional[_Iterable[_Union[UsageResponse.Model, _Mapping]]] = ...) -> None: ...
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.RepeatedCompositeFieldContainer[UsageResponse.Tenant]
    def __init__(self, tenants: _Optional[_Iterable[_Union[UsageResponse.Tenant, _Mapping]]] = ...) -> None: ...
