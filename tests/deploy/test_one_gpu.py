"""Rollouts under Kubernetes' own controllers, in a namespace whose quota is one GPU."""

import json
import re
import time

import pytest
import yaml

import tensorpier
from tests.deploy.pods import CHART
from tests.deploy.programs import DEPLOY, Program, run
from tests.support.server import wait_until

pytestmark = pytest.mark.deploy


class Namespace:
    def __init__(self, cluster, name):
        self._cluster, self._name = cluster, name
        self.run("kubectl", "create", "namespace", name)
        self.run("kubectl", "create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
        wait_until(lambda: "used" in self.get("quota")[0]["status"])

    def run(self, *command, **options):
        return run(*command, f"--namespace={self._name}", env=self._cluster, **options)

    def get(self, kind):
        time.sleep(0.2)  # callers poll this
        return json.loads(self.run("kubectl", "get", kind, "--output=json"))["items"]

    def images_on_the_gpu(self):
        containers = [pod["spec"]["containers"][0] for pod in self.get("pods")]
        return [each["image"] for each in containers if "nvidia.com/gpu" in each["resources"].get("limits", {})]

    def roll_out(self, image):
        """Waits for a pod of the image to have the GPU, and marks it ready, as there is no node."""
        wait_until(lambda: self.images_on_the_gpu() == [image], seconds=120)
        status = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
        (name,) = [
            pod["metadata"]["name"] for pod in self.get("pods") if pod["spec"]["containers"][0]["image"] == image
        ]
        self.run("kubectl", "patch", "pod", name, "--subresource=status", f"--patch={status}")


@pytest.fixture(scope="module")
def controlled(cluster):
    flags = ["--controllers=deployment,replicaset,statefulset,resourcequota", "--leader-elect=false", "--secure-port=0"]
    with Program(["kube-controller-manager", f"--kubeconfig={cluster['KUBECONFIG']}", *flags], None):
        yield cluster


def test_kserves_example_with_its_lines_for_a_gpu(controlled):
    text = (DEPLOY / "kserve/inference-service.yaml").read_text()
    service = yaml.safe_load(re.sub(r"# (image|resources):", r"\1:", text))
    predictor = service["spec"]["predictor"]
    assert service["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] == "Standard"
    assert predictor["model"]["image"] == f"tensorpier:{tensorpier.__version__}-nvidia"
    runtime = yaml.safe_load((DEPLOY / "kserve/serving-runtime.yaml").read_text())["spec"]

    namespace, labels = Namespace(controlled, "kserve"), {"app": "colours"}
    for image in (predictor["model"]["image"], "tensorpier:next-nvidia"):
        # The Deployment that KServe makes in that mode.
        container = runtime["containers"][0] | {"image": image, "resources": predictor["model"]["resources"]}
        spec = {
            "replicas": predictor["minReplicas"],
            "strategy": predictor.get("deploymentStrategy", {}),
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [container], "volumes": runtime["volumes"]},
            },
        }
        deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "colours"}, "spec": spec}
        namespace.run("kubectl", "apply", "--filename=-", input=json.dumps(deployment))
        namespace.roll_out(image)


def test_the_chart(controlled):
    namespace = Namespace(controlled, "chart")
    for tag in ("first-nvidia", "next-nvidia"):
        values = f"--set=replicaCount=1,devices.count=1,image.repository=tensorpier,image.tag={tag}"
        namespace.run("helm", "upgrade", "--install", "tensorpier", CHART, values)
        namespace.roll_out(f"tensorpier:{tag}")
