"""Whether OpenTelemetry's variables ask for traces. Its SDK is imported only if they do."""

import logging
import os
from typing import TYPE_CHECKING

from tensorpier_server.settings import SettingsError

if TYPE_CHECKING:
    from tensorpier_server.telemetry.trace_export import TraceExporter

log = logging.getLogger(__name__)


def exporter_from_environment() -> "TraceExporter | None":
    endpoint = _otlp_variable("ENDPOINT")
    kinds = [kind.strip() for kind in _variable("OTEL_TRACES_EXPORTER").split(",") if kind.strip()]
    if _variable("OTEL_SDK_DISABLED") == "true" or "none" in kinds or not (kinds or endpoint):
        return None
    if kinds and "otlp" not in kinds:
        log.warning("traces are off: OTEL_TRACES_EXPORTER is %s, and the server has only otlp", ",".join(kinds))
        return None
    # OpenTelemetry's SDKs differ in their default, so those who name gRPC's port often leave the protocol out.
    protocol = _otlp_variable("PROTOCOL") or ("grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        log.warning("the OTLP protocol %r is not offered; there are grpc and http/protobuf", protocol)
        protocol = "http/protobuf"
    from tensorpier_server.telemetry.trace_export import TraceExporter

    try:
        exporter = TraceExporter(over_grpc=protocol == "grpc")
    except (ValueError, OSError) as failure:
        raise SettingsError(f"an OTEL_* variable is wrong: {failure}") from None
    log.info("traces go to an OpenTelemetry collector, by %s", protocol)
    return exporter


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")
