"""The ServingRuntime, filled in as KServe does it, and called with KServe's clients."""

import shutil
import sys

import pytest
import yaml

import tensorpier
from tensorpier_server import example
from tests.deploy.pods import start_pod
from tests.deploy.programs import DEPLOY, new_host, run

pytestmark = pytest.mark.deploy

RUNTIME, SERVICE = (DEPLOY / "kserve" / name for name in ("serving-runtime.yaml", "inference-service.yaml"))

# kserve needs a process of its own, because it clashes with tritonclient.
CALLS = """
import asyncio, sys, yaml
import kserve

def check_fields(written, kind):
    if kind.startswith("list["):
        return [check_fields(each, kind[5:-1]) for each in written]
    if model := kind.startswith(("V1alpha1", "V1beta1")) and getattr(kserve.models, kind):
        kinds = {field: model.openapi_types[name] for name, field in model.attribute_map.items()}
        for field, value in written.items():
            check_fields(value, kinds[field])

async def call(url, address):
    request = kserve.InferRequest("colours", [kserve.InferInput("rgb", [1, 3], "FP32", [250, 150, 20])])
    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
        assert await client.is_model_ready(url, "colours")
        print((await client.infer(url, request, model_name="colours")).outputs[0].as_numpy()[0])
    async with kserve.InferenceGRPCClient(address) as client:
        print((await client.infer(request)).outputs[0].as_numpy()[0])

check_fields(yaml.safe_load(open(sys.argv[1])), "V1alpha1ServingRuntime")
check_fields(yaml.safe_load(open(sys.argv[2])), "V1beta1InferenceService")
asyncio.run(call(*sys.argv[3:]))
"""


def pod_for(name):
    spec = yaml.safe_load(RUNTIME.read_text().replace("{{.Name}}", name))["spec"]
    return {field: spec[field] for field in ("containers", "volumes")}


def test_kubernetes_takes_its_pod(cluster):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "colours"}, "spec": pod_for("colours")}
    assert "created" in run("kubectl", "create", "--dry-run=server", "-f-", input=yaml.safe_dump(pod), env=cluster)
    assert pod["spec"]["containers"][0]["image"] == f"tensorpier:{tensorpier.__version__}"


def test_kserves_clients_are_served_on_kserves_ports(tmp_path):
    (tmp_path / "fetched").mkdir()
    shutil.copy(example.PATH, tmp_path / "fetched/model.onnx")
    spec = pod_for(yaml.safe_load(SERVICE.read_text())["metadata"]["name"])
    (container,) = spec["containers"]
    container["volumeMounts"].append({"name": "fetched", "mountPath": "/mnt/models"})
    spec["volumes"].append({"name": "fetched", "hostPath": {"path": str(tmp_path / "fetched")}})
    probe = container["readinessProbe"]["httpGet"]
    with start_pod(spec, {}, tmp_path / "pod", new_host(), ports=(8080, 8081)) as pod:
        assert probe["port"] == 8080
        pod.wait_for(probe["path"])
        printed = run(sys.executable, "-c", CALLS, RUNTIME, SERVICE, pod.url("http"), pod.address("grpc"))
        assert printed.count("orange") == 2
        assert b'target="colours"' in pod.http("GET", "/metrics").body
        pod.process.kill()
