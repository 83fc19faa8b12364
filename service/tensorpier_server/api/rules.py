"""What both front ends apply to a request in the same way."""

from collections.abc import Sequence, Sized

from tensorpier.protocol.documents import Renewal, UploadTicket
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.residency import MAX_RENEWALS, Residency
from tensorpier.protocol.tensors import Array
from tensorpier_server.common import tracing
from tensorpier_server.engine.core import Core
from tensorpier_server.engine.dispatching import Urgency
from tensorpier_server.engine.running import Response
from tensorpier_server.registry.upload_files import File
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy

_CLIENT_NAME_LENGTH = 128
_MAX_TENSORS = 1024
_CHUNK_BYTES = 4 * 1024 * 1024
DEFAULT_URGENCY = Urgency()
_NOBODY = Caller(Tenant("", TenantPolicy(0, 0, memory=0, models=())), "")


def admit(core: Core, authorization: bytes, client: str, size: int, arrived: bool = True) -> ByteReservation:
    """Authenticate a request, and count it as in flight until its claim is released."""
    caller = Caller(core.tenants.identify(authorization), client[:_CLIENT_NAME_LENGTH])
    tracing.name_caller(caller)
    if size > core.settings.max_request:
        raise request_too_large(str(size), core.settings.max_request)
    # Without a key, a stated size reserves nothing: under many names, headers alone would take all the room.
    return ByteReservation(core.in_flight, caller, size if arrived or caller.tenant.keyed else 0)


def admit_anyone() -> ByteReservation:
    """For health checks and the description of the API, which need no key."""
    return ByteReservation(None, _NOBODY, 0)


def residency(keep: str | bool | None) -> Residency | None:
    if isinstance(keep, str) and keep.lower() not in ("", "true", "false"):
        return Residency.named(keep)
    return Residency.PERSISTENT if str(keep).lower() == "true" else None


def timing(answer: Response) -> dict[str, int]:
    """The parameters in which a reply says how long its request waited and ran."""
    result = answer.result
    if result is None:
        return {}
    return {"queue_time_us": round(result.queue_seconds * 1e6), "device_time_us": round(result.device_seconds * 1e6)}


def begin_upload(core: Core, tenant: Tenant, name: str, files: list[File]) -> UploadTicket:
    with core.drain_tracker:
        upload_id = core.models.uploads.begin(tenant, name, files)
    return {"id": upload_id, "chunk_bytes": min(_CHUNK_BYTES, core.settings.max_request // 2)}


def renew(core: Core, tenant: Tenant, ids: Sequence[str]) -> Renewal:
    if len(ids) > MAX_RENEWALS:
        raise Cause.BAD_REQUEST.error(f"the request renews {len(ids)} tensors; the limit is {MAX_RENEWALS}")
    gone = core.computations.renew(tenant, core.residents.renew(tenant, ids))
    return {"lease_seconds": core.residents.lease_seconds, "gone": gone}


def only_resident(label: str, has_data: bool) -> None:
    if has_data:
        raise Cause.BAD_REQUEST.error(f"{label} names a resident tensor, so it cannot also have data")


def urgency(timeout_microseconds: int, priority: int) -> Urgency:
    if timeout_microseconds < 0 or priority < 0:
        raise Cause.BAD_REQUEST.error("the parameters timeout (in microseconds) and priority cannot be negative")
    return (
        Urgency(timeout_microseconds / 1e6 or None, priority) if timeout_microseconds or priority else DEFAULT_URGENCY
    )


def refuse_sequences(sequence_id: object, start: object, end: object) -> None:
    if sequence_id:
        raise Cause.NOT_OFFERED.error("sequences are not offered; leave sequence_id out")
    if start or end:
        raise Cause.BAD_REQUEST.error("sequence_start and sequence_end need a sequence_id")


def only_in_region(label: str, has_data: bool) -> None:
    if has_data:
        raise Cause.BAD_REQUEST.error(f"{label} names a shared-memory region, so it cannot also have data")


def limit_tensors(*lists: Sized) -> None:
    if (count := max(map(len, lists))) > _MAX_TENSORS:
        raise Cause.BAD_REQUEST.error(f"the request lists {count} inputs or outputs; the limit is {_MAX_TENSORS}")


def input_label(name: str, position: int) -> str:
    return f"input {quoted(name) if name else position}"


def input_type(label: str, datatype: str, open_protocol: bool) -> ElementType:
    try:
        element = ElementType.named(datatype)
    except OdlaError as unknown:
        raise unknown.cause.error(f"{label} has the {unknown}") from None
    if open_protocol and not element.in_open_protocol:
        raise _only_on_v1(label, element)
    return element


def output_type(name: str, array: Array, open_protocol: bool) -> ElementType:
    element = ElementType.of(array.dtype)
    if open_protocol and not element.in_open_protocol:
        raise _only_on_v1(f"output {name!r}", element)
    return element


def request_too_large(size: str, limit: int) -> OdlaError:
    return Cause.TOO_LARGE.error(f"the request is {size} bytes, over the limit of {limit} (max_request)")


def _only_on_v1(label: str, element: ElementType) -> OdlaError:
    return Cause.BAD_DTYPE.error(f"{label} is {element.name}, which the Open Inference Protocol lacks; use /v1")
