"""The names of the HTTP headers and gRPC metadata that the protocol uses."""

ODLA_STATUS = "odla-status"
INFINI_STATUS = "infini-status"
CLIENT = "tensorpier-client"
TIMEOUT = "tensorpier-timeout"  # HTTP's counterpart of a gRPC deadline, in microseconds
REQUEST_ID = "x-request-id"
JSON_LENGTH = "inference-header-content-length"
FRAME_LENGTH_BYTES = 4  # each response on an HTTP stream starts with its own JSON's length, little-endian
