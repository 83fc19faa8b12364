"""Schemathesis makes requests from the OpenAPI document, and holds a real server's answers against it.

Names and bodies made from a schema alone are nearly all refused at once, so most requests here name things that
exist, and many bodies start from the document's own examples.
"""

import json
import os
import re
from collections import Counter
from random import Random

import pytest
import requests
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tensorpier_server import example
from tests.fuzz.mutations import SEED, input_count, mutate_value
from tests.fuzz.readings import DATATYPES
from tests.support import onnx_models
from tests.support.server import Server
from tests.support.shared_objects import SharedObject

pytestmark = pytest.mark.slow

# A request costs as much as some hundreds of inputs to a parser.
REQUESTS_PER_OPERATION = max(12, input_count(0) // 1000)
MODEL = onnx_models.scale(2).SerializeToString()
OBJECT_KEY = f"/schemathesis-{os.getpid()}"
IN_REGION = {"shared_memory_region": "region", "shared_memory_byte_size": 12}
BODIES = {
    "InferRequest": [
        example.REQUEST | {"outputs": [{"name": "confidence", "parameters": {"classification": 1}}]},
        example.REQUEST | {"id": "1", "parameters": {"timeout": 10**8, "priority": 1, "keep": "first_victim"}},
        {"inputs": [{"name": "rgb", "datatype": "FP32", "shape": [1, 3], "parameters": IN_REGION}]},
    ],
    "IndexRequest": [{"ready": True}],
    "LoadRequest": [{}, {"parameters": {"config": '{"max_batch_size": 4}'}}],
    "LocalRequest": [{"host": "another"}],
    "ReadRequest": [{"parameters": {"binary_data_output": True}}],
    "RegisterRequest": [{"key": OBJECT_KEY, "byte_size": 12, "offset": 0}],
    "RenewRequest": [{"ids": ["unknown"]}],
    "UploadRequest": [{"name": "uploaded", "files": [{"path": "model.onnx", "size": len(MODEL)}]}],
}
WORDS = [*DATATYPES, *IN_REGION, "parameters", "resident", "binary_data_size", "sequence_id", "param_struct"]


@pytest.fixture(scope="module")
def server():
    with (
        SharedObject(12, OBJECT_KEY),
        Server("--example", "--system-shared-memory", env={"HF_HUB_OFFLINE": "1"}) as running,
    ):
        yield running


class Examples:
    def __init__(self, server, document):
        self.server, self.document = server, document

    def bodies(self, schema):
        documented, own = self.document["components"]["schemas"][schema].get("examples", []), BODIES.get(schema, [])
        # The first must work, and these two name a file and an object that only this test has.
        return own + documented if schema in ("UploadRequest", "RegisterRequest") else documented + own

    def bodies_of(self, operation):
        content = self.document["paths"][operation.path][operation.method].get("requestBody", {}).get("content", {})
        if "application/json" not in content:
            return [MODEL] if content else []
        return self.bodies(content["application/json"]["schema"]["$ref"].rpartition("/")[2])

    def names(self, path):
        return {name: self._name(name, path) for name in re.findall(r"{(\w+)}", path)}

    def _name(self, name, path):
        if name == "tensor":
            return self._create("/v1/tensors", "PutRequest")["outputs"][0]["resident"]
        if name == "computation":
            return self._create("/v1/computations", "CreateRequest")["id"]
        if name == "upload":
            upload = self._create("/v1/uploads", "UploadRequest")["id"]
            self.server.http("PUT", f"/v1/uploads/{upload}/files/0/0", MODEL)
            return upload
        region = "another" if path.endswith("register") else "region"
        return {"name": example.NAME, "version": "1", "op": "topk", "region": region, "position": 0, "offset": 0}[name]

    def _create(self, path, schema):
        reply = self.server.http("POST", path, self.bodies(schema)[0])
        assert reply.code == 200, reply.body
        return reply.json()


def bring_closer(random, case, names, bodies, wholly):
    """Swaps some of what was generated for what works."""
    if wholly or random.random() < 0.8:
        case.path_parameters = names
    if wholly or random.random() < 0.8:
        case.headers.clear()
    body = case.body
    if bodies and (wholly or random.random() < 0.7):
        body = bodies[0] if wholly else random.choice(bodies)
        if isinstance(body, dict) and not wholly:
            generated = case.body if isinstance(case.body, dict) else {}
            body = random.choice([generated | body, mutate_value(random, body, WORDS), mutate_value(random, body)])
        case.media_type = "application/octet-stream"  # so that it is sent as it is, and the server does not mind
        case.body = body if isinstance(body, bytes) else json.dumps(body).encode()


def keep_to_own_objects(case):
    """A generated key could name someone else's shared memory."""
    body = json.loads(case.body) if isinstance(case.body, bytes) and case.body.startswith(b'{"') else case.body
    if isinstance(body, dict) and isinstance(key := body.get("key"), str) and key != OBJECT_KEY:
        case.media_type, case.body = "application/octet-stream", json.dumps(body | {"key": OBJECT_KEY + key}).encode()


def answers_of(server, session, operation, examples):
    # Imported late, since it is slow and `make test` collects this file too.
    import schemathesis
    from schemathesis.specs.openapi import checks

    conformance = [
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_headers_conformance,
        checks.response_schema_conformance,
    ]
    modes = st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode])
    random, codes, bodies = Random(f"{SEED} {operation.label}"), Counter(), examples.bodies_of(operation)

    @seed(SEED)
    @settings(max_examples=REQUESTS_PER_OPERATION, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(modes if bodies or "{" in operation.path else operation.as_strategy())
    def call(case):
        names = examples.names(operation.path)
        bring_closer(random, case, names, bodies, wholly=not codes)
        if operation.path.endswith("/register"):
            keep_to_own_objects(case)
        reply = case.call(base_url=server.url("http"), session=session, timeout=120)
        assert codes or reply.status_code == 200, ("the example failed", case.as_curl_command(), reply.content)
        codes[reply.status_code] += 1
        # 501 is an extension that is not offered, and 504 the request's own timeout.
        assert reply.status_code < 500 or reply.status_code in (501, 504), (case.as_curl_command(), reply.content)
        assert (reply.headers["odla-status"] == ["ODLA_SUCCESS"]) == (reply.status_code == 200)
        case.validate_response(reply, checks=conformance)
        # A tenant may have only a few uploads under way.
        begun = reply.json()["id"] if (operation.path, reply.status_code) == ("/v1/uploads", 200) else None
        if upload := names.get("upload", begun):
            server.http("DELETE", f"/v1/uploads/{upload}")

    call()
    return codes


def test_every_answer_is_as_described_and_none_is_a_bug(server):
    import schemathesis

    document = server.http("GET", "/openapi.json").json()
    examples, total = Examples(server, document), Counter()
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        for found in schemathesis.openapi.from_dict(document).get_all_operations():
            operation = found.ok()
            if operation.tags == ["OpenAI"] and operation.method == "post":  # test_openai_bodies.py has these
                continue
            # An earlier operation may have taken these away.
            server.http("POST", f"/v2/repository/models/{example.NAME}/load")
            server.http("POST", "/v2/systemsharedmemory/region/region/register", BODIES["RegisterRequest"][0])
            codes = answers_of(server, session, operation, examples)
            print(operation.label, dict(codes))
            total += codes
    print(f"{total.total()} requests; by HTTP code: {dict(sorted(total.items()))}")
    assert server.status()["worker_restarts"] == 0
