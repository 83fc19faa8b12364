"""Completes FastAPI's OpenAPI document with what it cannot see: the tensor routes, the bodies and the errors."""

import re
from typing import Any

import msgspec
from fastapi import FastAPI

from tensorpier.protocol import headers
from tensorpier.protocol.documents import CreatedComputation, ErrorBody
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server import example
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.documents import Document
from tensorpier_server.api.http.control_routes import OPEN_PATHS
from tensorpier_server.api.http.openai import documents
from tensorpier_server.api.http.openai.errors import OpenAiErrorBody
from tensorpier_server.engine.computations.document import Computation

_TENSOR_ROUTES = {
    **{
        f"/{api}/models/{{name}}{version}/infer": ("models", summary, bodies.InferRequest, bodies.InferResponse)
        for api, summary in (("v2", "Infer"), ("v1", "Infer, with any element type"))
        for version in ("", "/versions/{version}")
    },
    "/v1/ops/{op}/run": ("ops", "Run an op", bodies.RunOpRequest, bodies.TensorsResponse),
    "/v1/computations": ("computations", "Create a computation", bodies.CreateRequest, CreatedComputation),
    "/v1/computations/{computation}/run": ("computations", "Run it", bodies.InferRequest, bodies.InferResponse),
    "/v1/tensors": ("resident tensors", "Put tensors", bodies.PutRequest, bodies.TensorsResponse),
    "/v1/tensors/{tensor}/read": ("resident tensors", "Read a tensor", bodies.ReadRequest, bodies.TensorsResponse),
}
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_EVENTS = {"text/event-stream": {"schema": {"type": "object", "properties": {"data": {"type": "string"}}}}}
_TEXT = {"text/plain": {"schema": {"type": "string"}}}
_OPENAI = "OpenAI"
# A summary, the body if there is one, the JSON reply, and what the reply may be instead.
_OPENAI_ROUTES: dict[str, tuple[str, type | None, type, dict[str, Any]]] = {
    "/v1/models": ("List the models that the caller may use", None, documents.ModelList, {}),
    "/v1/models/{name}": ("Find one of them", None, documents.ModelCard, {}),
    "/v1/embeddings": ("Embed texts", documents.EmbeddingRequest, documents.EmbeddingList, {}),
    "/v1/rerank": ("Rank documents for a query", documents.RerankRequest, documents.Ranking, {}),
    "/v2/rerank": ("Rank documents, at Cohere's newer path", documents.RerankRequest, documents.Ranking, {}),
    "/v1/chat/completions": ("Answer a chat", documents.ChatRequest, documents.Completion, _EVENTS),
    "/v1/completions": ("Continue prompts", documents.CompletionRequest, documents.Completion, _EVENTS),
    "/v1/audio/transcriptions": ("Transcribe speech", documents.TranscriptionRequest, documents.Transcription, _TEXT),
}
_GENERATE = bodies.GenerateRequest
# By the end of the path: a summary, the body, the reply's content if it is not JSON, and what the reply holds.
_RESPONSE_ROUTES: dict[tuple[str, str], tuple[str, type, dict[str, Any] | None, str]] = {
    ("v2", "generate"): ("Infer, with inputs and outputs as JSON fields", _GENERATE, None, "The outputs"),
    ("v2", "generate_stream"): (
        "Generate, with any number of responses",
        _GENERATE,
        _EVENTS,
        "An event for each response, whose data is as for generate. A late failure is an event that holds `error`.",
    ),
    ("v1", "stream"): (
        "Infer, with any number of responses",
        bodies.InferRequest,
        _BINARY,
        "A frame for each response: its JSON's length in 4 bytes, little-endian, that JSON, and its outputs' bytes.",
    ),
}
# The body of each other route that reads one, and whether it is required.
_CONTROL_BODIES = {
    "/v2/repository/index": (bodies.IndexRequest, False),
    "/v2/repository/models/{name}/load": (bodies.LoadRequest, False),
    "/v2/systemsharedmemory/region/{region}/register": (bodies.RegisterRequest, True),
    "/v1/tensors/renew": (bodies.RenewRequest, True),
    "/v1/local": (bodies.LocalRequest, True),
    "/v1/uploads": (bodies.UploadRequest, True),
    "/v1/ops/{op}/shapes": (bodies.OpShapesRequest, True),
    "/v1/ops/{op}/dtypes": (bodies.OpDtypesRequest, True),
}
_EXAMPLE: Any = example.REQUEST
_SCORES = {"datatype": "FP32", "shape": [4], "data": [1, 9, 3, 7]}
_BODY_EXAMPLES = {
    "InferRequest": example.REQUEST,
    "GenerateRequest": {tensor["name"]: tensor["data"] for tensor in _EXAMPLE["inputs"]},
    "RunOpRequest": {"inputs": [_SCORES], "params": {"k": 2}},
    "OpShapesRequest": {"shapes": [[2, 6]], "params": {"k": 2}},
    "OpDtypesRequest": {"datatypes": ["FP32"], "params": {"k": 2}},
    "PutRequest": {"inputs": [_SCORES]},
    "ReadRequest": {"parameters": {"binary_data_output": False}},
    "RenewRequest": {"ids": []},
    "IndexRequest": {"ready": False},
    "LoadRequest": {"parameters": {}},
    "LocalRequest": {"host": "elsewhere"},
    "UploadRequest": {"name": "mine", "files": [{"path": "model.onnx", "size": 1024}]},
    "RegisterRequest": {"key": "/inputs", "byte_size": 12},
    "TranscriptionRequest": {"model": "speech", "language": "en", "response_format": "json"},
    "EmbeddingRequest": {"model": "embedder", "input": ["a text", "another"]},
    "RerankRequest": {"model": "ranker", "query": "a question", "documents": ["an answer", "a remark"]},
    "ChatRequest": {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20},
    "CompletionRequest": {"model": "chat", "prompt": "Once upon a time", "max_tokens": 20},
    "CreateRequest": {
        "computation": {
            "arguments": [{"name": "rgb", "datatype": "FP32"}],
            "steps": [{"op": "softmax", "inputs": ["rgb"], "outputs": ["shares"]}],
            "outputs": {"shares": "shares"},
        }
    },
}
_NUMBER = {"type": "integer", "minimum": 0}
# Swagger UI fills a field from the parameter's `example`, and not from its schema's.
_PATH_PARAMETERS: dict[str, dict[str, Any]] = {
    "name": {"example": example.NAME},
    "version": {"example": "1"},
    "op": {"example": "topk"},
    "region": {"example": "inputs"},
    "position": {"example": 0, "schema": _NUMBER},
    "offset": {"example": 0, "schema": _NUMBER},
    "tensor": {"description": "An output's `resident`, from POST /v1/tensors"},
    "computation": {"description": "The `id` from POST /v1/computations"},
    "upload": {"description": "The `id` from POST /v1/uploads"},
}
_ABOUT_THE_EXAMPLES = (
    f"The examples call the model `{example.NAME}`, which `--example` serves. "
    "Those of OpenAI's routes call Hugging Face models named `embedder`, `ranker`, `chat` and `speech`."
)
_JSON_LENGTH = {
    "description": "With binary tensors: how many bytes of the body are JSON. The tensors' bytes follow, in order.",
    "schema": _NUMBER,
}
_CLIENT = {"description": "Callers that share a key share its time equally by this name.", "schema": {"type": "string"}}
_STATUS = {"required": True, "schema": {"enum": [status.wire_name for status in OdlaStatus]}}


def add_documentation_routes(app: FastAPI) -> list[str]:
    """Serve the description of all routes, and return their paths. It is built now, as that takes 50 ms."""
    document = _describe(app)
    app.add_route("/openapi.json", Document(msgspec.json.encode(document)).respond, include_in_schema=False)
    return list(document["paths"])


def _describe(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    document["info"]["description"] = _ABOUT_THE_EXAMPLES
    document["servers"] = [{"url": "."}]  # where the document is, which a gateway may put under a prefix
    components = document["components"]["schemas"]
    for never_sent in ("HTTPValidationError", "ValidationError"):
        components.pop(never_sent, None)

    def as_json(kind: type) -> dict[str, Any]:
        (reference,), used = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        components.update(used)
        return {"application/json": {"schema": reference}}

    computation = as_json(Computation)["application/json"]["schema"]
    paths = document["paths"]
    for path, (tag, summary, request, response) in _TENSOR_ROUTES.items():
        success = {"content": as_json(response) | _BINARY, "headers": {headers.JSON_LENGTH: _JSON_LENGTH}}
        paths[path] = {
            "post": {
                "tags": [tag],
                "summary": summary,
                "parameters": [
                    {"name": headers.JSON_LENGTH, "in": "header", **_JSON_LENGTH},
                    {"name": headers.CLIENT, "in": "header", **_CLIENT},
                ],
                "requestBody": {"required": True, "content": as_json(request) | _BINARY},
                "responses": {"200": {"description": "The outputs", **success}},
            }
        }
    for (api, action), (summary, sent, given, description) in _RESPONSE_ROUTES.items():
        for version in ("", "/versions/{version}"):
            content = given or as_json(bodies.GenerateResponse)
            paths[f"/{api}/models/{{name}}{version}/{action}"] = {
                "post": {
                    "tags": ["models"],
                    "summary": summary,
                    "parameters": [{"name": headers.CLIENT, "in": "header", **_CLIENT}],
                    "requestBody": {"required": True, "content": as_json(sent)},
                    "responses": {"200": {"description": description, "content": content}},
                }
            }
    for path, (summary, taken, reply, instead) in _OPENAI_ROUTES.items():
        operation: dict[str, Any] = {
            "tags": [_OPENAI],
            "summary": summary,
            "parameters": [{"name": headers.CLIENT, "in": "header", **_CLIENT}],
            "responses": {"200": {"description": "The reply", "content": as_json(reply) | instead}},
        }
        if taken is not None:
            media_type = "multipart/form-data" if taken is documents.TranscriptionRequest else "application/json"
            operation["requestBody"] = {"required": True, "content": {media_type: as_json(taken)["application/json"]}}
        paths[path] = {"get" if taken is None else "post": operation}
    choices = documents.ChatChoice, documents.ChatChunkChoice, documents.TextChoice
    any_choice = [as_json(kind)["application/json"]["schema"] for kind in choices]
    components["Completion"]["properties"]["choices"] = {"type": "array", "items": {"anyOf": any_choice}}
    for path, (request, required) in _CONTROL_BODIES.items():
        paths[path]["post"]["requestBody"] = {"required": required, "content": as_json(request)}
    paths["/v1/uploads/{upload}/files/{position}/{offset}"]["put"]["requestBody"] = {"content": _BINARY}
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    error_content, openai_error_content = as_json(ErrorBody), as_json(OpenAiErrorBody)
    for path, operations in paths.items():
        for operation in operations.values():
            _complete(path, operation, openai_error_content if path in _OPENAI_ROUTES else error_content)
    # These are read in a second step, so their bodies' types do not describe them.
    components["CreateRequest"]["properties"]["computation"] = computation
    for name in ("RunOpRequest", "OpShapesRequest", "OpDtypesRequest", "Step"):
        components[name]["properties"]["params"] = {"type": ["object", "null"]}
    for name, body in _BODY_EXAMPLES.items():
        components[name]["examples"] = [body]
    return document


def _complete(path: str, operation: dict[str, Any], error_content: dict[str, Any]) -> None:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} | _PATH_PARAMETERS.get(name, {})
        for name in re.findall(r"{(\w+)}", path)
    ]
    operation["parameters"] = in_path + [other for other in operation.get("parameters", []) if other["in"] != "path"]
    if path not in OPEN_PATHS:
        operation["security"] = [{"key": []}, {}]  # a server without keys needs none
    failure = {"description": "A failure", "content": error_content}
    operation["responses"] = {"200": operation["responses"]["200"], "default": failure}
    for response in operation["responses"].values():
        response.setdefault("headers", {})[headers.ODLA_STATUS] = _STATUS
