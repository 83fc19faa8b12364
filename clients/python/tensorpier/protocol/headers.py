"""The names of the HTTP headers and gRPC metadata that the protocol uses."""

ODLA_STATUS = "odla-status"
INFINI_STATUS = "infini-status"
CLIENT = "tensorpier-client"
REQUEST_ID = "x-request-id"
JSON_LENGTH = "inference-header-content-length"
