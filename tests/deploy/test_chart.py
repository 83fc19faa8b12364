"""The chart's output: that Kubernetes takes it, and that what it describes really serves."""

import base64
import itertools
import json
import subprocess
import tomllib
from contextlib import ExitStack

import kubernetes_validate
import numpy as np
import pytest
import yaml

import tensorpier
from tensorpier_server.settings import Settings
from tests.deploy.pods import CHART, cluster_dns, render, secret, start_pod
from tests.deploy.programs import new_host, run, serves_a_model_and_an_op
from tests.deploy.traffic import DOORS, homes, load
from tests.support.certificates import Authority
from tests.support.server import ROOT, wait_until

pytestmark = pytest.mark.deploy

KUBERNETES = "1.34"
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
VALUES = {
    "default": {},
    "manual": yaml.safe_load((ROOT / "docs/deployment.md").read_text().split("```yaml\n")[1].split("```")[0]),
    "everything": {
        "image": {"repository": "registry.example:5000/tensorpier", "tag": 2},
        "imagePullSecrets": [{"name": "pull"}],
        "devices": {"count": 2, "type": "ascend", "resource": "huawei.com/Ascend910"},
        "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}, "subPath": "live"},
        "tenants": {"search": {"weight": 0.5, "max_queue": 5_000_000}, "2024": {}, "a.b": {"models": ["*"]}},
        "settings": {"max_request": 100_000_000, "short_lane": False},
        "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
        "envFrom": [{"secretRef": {"name": "more"}}],
        "state": {"size": "1Ti", "storageClassName": "fast"},
        "drainDelaySeconds": 2.5,
        "podDisruptionBudget": {"maxUnavailable": "25%"},
        "autoscaling": {"enabled": True},
        "service": {"type": "LoadBalancer", "httpPort": 443, "annotations": {"a": "b"}},
        "gateway": {"tlsSecret": "tls", "nodeSelector": {"pool": "edge"}, "tolerations": [{"operator": "Exists"}]},
        "podAnnotations": {"a": "b"},
        "nodeSelector": {"pool": "npu"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAffinity": {}},
    },
    "bare": {
        "replicaCount": 1,
        "resources": None,
        "podDisruptionBudget": {"enabled": False},
        "state": {"persistent": False},
    },
}


def pod_of(objects, kind):
    (workload,) = [each for (its_kind, _), each in objects.items() if its_kind == kind]
    pod = workload["spec"]["template"]["spec"]
    # The controller adds a volume for each claim, which starts empty.
    claims = workload["spec"].get("volumeClaimTemplates", [])
    return pod | {
        "volumes": [*pod["volumes"], *({"name": each["metadata"]["name"], "emptyDir": {}} for each in claims)]
    }


def test_each_replica_claims_a_volume_for_its_state():
    objects = render(VALUES["everything"])
    (claim,), pod = objects["StatefulSet", "tensorpier"]["spec"]["volumeClaimTemplates"], pod_of(objects, "StatefulSet")
    (mount,) = [each for each in pod["containers"][0]["volumeMounts"] if each["name"] == claim["metadata"]["name"]]
    assert f"--state-dir={mount['mountPath']}" in pod["containers"][0]["args"]
    assert (claim["spec"]["storageClassName"], claim["spec"]["resources"]["requests"]) == ("fast", {"storage": "1Ti"})
    assert {"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}} in pod["volumes"]


def config_of(objects):
    return tomllib.loads(objects["ConfigMap", "tensorpier"]["data"]["server.toml"])


@pytest.mark.parametrize("name", VALUES)
def test_it_lints_and_kubernetes_takes_it(name, cluster):
    run("helm", "lint", "--strict", CHART, "--values=-", input=yaml.safe_dump(VALUES[name]))
    rendered = render(VALUES[name], release="a-release-whose-name-is-as-long-as-helm-will-ever-let")
    objects = [each for (kind, _), each in rendered.items() if kind != "PodMonitor"]  # an operator defines that
    for each in objects:
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    # A workload's template gets only some of a pod's checks.
    for kind in ("StatefulSet", "Deployment"):
        objects.append(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": kind.lower()}, "spec": pod_of(rendered, kind)}
        )
    create = ["kubectl", "create", "--dry-run=server", "--warnings-as-errors", "--filename=-"]
    assert run(*create, input=yaml.safe_dump_all(objects), env=cluster).count("created") == len(objects)


def test_an_upgrade_keeps_the_keys_that_it_made(cluster):
    def keys():
        return yaml.safe_load(run("kubectl", "get", "secret", "pier-tensorpier-keys", "-oyaml", env=cluster))["data"]

    assert "grpc://pier-tensorpier.team:8001" in run("helm", "install", "pier", CHART, env=cluster)
    first = keys()
    run("helm", "upgrade", "pier", CHART, "--set=tenants.search.weight=3,autoscaling.enabled=true", env=cluster)
    second = keys()
    assert second["admin"] == first["admin"] != second["search"]
    assert len(base64.b64decode(second["search"])) == 32


def test_its_versions_are_the_servers():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == tensorpier.__version__


def test_devices_are_requested_and_named():
    objects = render({"devices": {"count": 2}})
    (container,) = pod_of(objects, "StatefulSet")["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert container["image"] == f"tensorpier:{tensorpier.__version__}-nvidia"
    assert config_of(objects)["device"] == ["nvidia:0", "nvidia:1"]


def test_numbers_and_odd_names_reach_the_server_as_they_were_written():
    config = config_of(render(VALUES["everything"]))
    for name, table in config["tenants"].items():
        table["key"] = name + table.pop("key_file")
    settings = Settings(**{**config, "models": []})
    assert (settings.max_request, settings.drain_delay_seconds, settings.short_lane) == (100_000_000, 2.5, False)
    assert settings.tenants.keys() == {"admin", "search", "2024", "a.b"}
    assert (settings.tenants["search"].weight, settings.tenants["search"].max_queue) == (0.5, 5_000_000)


def test_a_pod_whose_model_is_missing_never_turns_ready(tmp_path):
    objects = render({"models": {"sources": {"ranker": "/models/ranker.onnx"}}})
    with start_pod(pod_of(objects, "StatefulSet"), objects, tmp_path, new_host()) as pod:
        assert pod.process.wait(120) == 1
    assert "ranker would not load" in json.loads(pod.log().splitlines()[-1])["message"]


def test_the_monitor_names_a_port_and_a_key_that_exist():
    objects = render({"podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}})
    spec, template = (
        objects["PodMonitor", "tensorpier"]["spec"],
        objects["StatefulSet", "tensorpier"]["spec"]["template"],
    )
    (endpoint,) = spec["podMetricsEndpoints"]
    assert spec["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert endpoint["port"] in [port["name"] for port in template["spec"]["containers"][0]["ports"]]
    credentials = endpoint["authorization"]["credentials"]
    assert credentials["key"] in objects["Secret", credentials["name"]]["data"]


@pytest.mark.parametrize("mistake", ["tenants.search.key=abc", "settings.http_port=9", "devices.gpus=1"])
def test_a_mistake_in_the_values_is_named(mistake):
    done = subprocess.run(["helm", "template", CHART, "--set", mistake], capture_output=True, text=True)
    assert done.returncode
    assert mistake.partition("=")[0].rpartition(".")[2] in done.stderr


class Release(ExitStack):
    """Its pods, as processes. A pod that is started again has a new address, as in a cluster."""

    def __init__(self, objects, folder):
        super().__init__()
        self._objects, self._folders = objects, (folder / str(number) for number in itertools.count())
        self._names, self.replicas = {}, {}
        self._dns = self.enter_context(cluster_dns(self._names))

    def start_replica(self, name):
        host, service = new_host(), self._objects["StatefulSet", "tensorpier"]["spec"]["serviceName"]
        assert self._objects["Service", service]["spec"]["clusterIP"] == "None"
        pod = start_pod(pod_of(self._objects, "StatefulSet"), self._objects, next(self._folders), host)
        self._names[f"{name}.{service}.team.svc.cluster.local"] = host
        self.replicas[name] = self.enter_context(pod)
        return pod

    def start_gateway(self, host):
        def edit(text):
            return text.replace("parse-resolv-conf", f"nameserver test {self._dns}")

        spec = pod_of(self._objects, "Deployment")
        env = {"GATEWAY_HTTP": f"{host}:8000", "GATEWAY_GRPC": f"{host}:8001", "GATEWAY_HEALTH": f"{host}:8404"}
        pod = start_pod(spec, self._objects, next(self._folders), host, ports=(8404, 0), env=env, edit=edit)
        self.enter_context(pod).wait_for(spec["containers"][0]["readinessProbe"]["httpGet"]["path"])
        pod.ports = {"http": 8000, "grpc": 8001}
        return pod


def test_its_pods_serve_and_a_rollout_fails_no_call_even_without_retries(few_models, tmp_path):
    keys = {f"t{number}": f"secret-{number}" for number in range(6)}
    objects = render(
        {
            "tenants": {name: {"weight": 2} for name in keys},
            "keys": {"existingSecret": "ours"},
            "models": {"volume": {"hostPath": {"path": str(few_models.parent)}}, "subPath": few_models.name},
        }
    )
    objects["Secret", "ours"] = secret(admin="boss\n", **keys)
    with Release(objects, tmp_path) as release:
        pods = [release.start_replica(f"tensorpier-{number}") for number in range(2)]
        (container,) = pod_of(objects, "StatefulSet")["containers"]
        for pod, probe in itertools.product(pods, ("startupProbe", "readinessProbe", "livenessProbe")):
            pod.wait_for(container[probe]["httpGet"]["path"])
        gateway, another = release.start_gateway(new_host()), release.start_gateway(new_host())

        def replicas_of(gateway):
            return set(homes(gateway, keys.values()).values())

        wait_until(lambda: gateway.answers("/v2/health/ready") and another.answers("/v2/health/ready"))
        wait_until(lambda: replicas_of(gateway) == replicas_of(another) == release.replicas.keys())
        before = homes(gateway, keys.values())
        wait_until(lambda: homes(another, keys.values(), "grpc") == before)
        serves_a_model_and_an_op(gateway, "boss")
        assert gateway.http("GET", "/v1/usage").code == 401

        with load(gateway, keys.values(), retries=0) as goes_on:
            for name in list(release.replicas):
                assert release.replicas[name].stop() == 0
                goes_on()
                release.start_replica(name).wait_for()
                wait_until(lambda: all(homes(gateway, keys.values(), door) == before for door in DOORS))
                goes_on()
        for pod in release.replicas.values():
            pod.process.kill()  # spares their drain


def test_it_serves_a_model_from_the_hub_over_tls_with_the_key_that_it_made(tmp_path):
    objects = render({"models": {"sources": {"minilm": MINILM}}, "gateway": {"tlsSecret": "tls"}, "replicaCount": 1})
    key = base64.b64decode(objects["Secret", "tensorpier-keys"]["data"]["admin"]).decode()
    authority, ids = Authority(tmp_path), np.ones((1, 8), np.int64)
    identity = authority.server(hosts=[host := new_host()])
    objects["Secret", "tls"] = secret(
        **{"tls.crt": identity.cert_file.read_text(), "tls.key": identity.key_file.read_text()}
    )
    with Release(objects, tmp_path) as release:
        release.start_replica("tensorpier-0").wait_for()
        gateway = release.start_gateway(host)
        for door in DOORS:
            with tensorpier.Client(f"{door}s://{gateway.address(door)}", key, ca_file=authority.ca_file) as pier:
                outputs = pier.infer("minilm", dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ids))
                assert outputs["last_hidden_state"].shape == (1, 8, 384)
