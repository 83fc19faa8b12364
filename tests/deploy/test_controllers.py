"""The chart under Kubernetes' own controllers. There is no node, so the tests say when a pod is ready."""

import json
import subprocess
import time

import pytest

from tests.deploy.pods import CHART
from tests.deploy.programs import Program, run
from tests.support.server import USERS_ENVIRONMENT, wait_until

pytestmark = pytest.mark.deploy


class Release:
    def __init__(self, cluster, name):
        self._cluster, self.name = cluster, name

    def set(self, values):
        run("helm", "upgrade", "--install", self.name, CHART, f"--set={values}", env=self._cluster)

    def get(self, *what):
        time.sleep(0.2)  # callers poll this
        return json.loads(run("kubectl", "get", *what, "--output=json", env=self._cluster))

    def replicas(self):
        return self.get("statefulset", self.name)["spec"]["replicas"]

    def scale(self, replicas):
        """As the autoscaler does."""
        run("kubectl", "scale", "statefulset", self.name, f"--replicas={replicas}", env=self._cluster)

    def servers(self):
        """Each one's id, by its number."""
        labels = f"app.kubernetes.io/instance={self.name},app.kubernetes.io/component=server"
        pods = [pod["metadata"] for pod in self.get("pods", f"--selector={labels}")["items"]]
        return {int(pod["name"].rpartition("-")[2]): pod["uid"] for pod in pods}

    def make_ready(self, number):
        status = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
        patch = ["patch", "pod", f"{self.name}-{number}", "--subresource=status", f"--patch={status}"]
        run("kubectl", *patch, env=self._cluster)

    def evict(self, number):
        """As a node's drain does. Gives the refusal, if there is one."""
        pod = f"{self.name}-{number}"
        command = ["kubectl", "create", f"--raw=/api/v1/namespaces/team/pods/{pod}/eviction", "--filename=-"]
        body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
        env = USERS_ENVIRONMENT | self._cluster
        return subprocess.run(command, input=body, env=env, capture_output=True, text=True).stderr


@pytest.fixture(scope="module")
def controlled(cluster):
    flags = ["--controllers=statefulset,disruption", "--leader-elect=false", "--secure-port=0"]
    with Program(["kube-controller-manager", f"--kubeconfig={cluster['KUBECONFIG']}", *flags], None):
        yield cluster


def test_a_rollout_and_a_drain_wait_for_the_last_replica_to_be_ready(controlled):
    release = Release(controlled, "tensorpier-rolled")

    def replaced(number, before):
        return wait_until(lambda: (now := release.servers()).get(number, before[number]) != before[number] and now)

    def disruptions_allowed():
        return release.get("poddisruptionbudget", f"{release.name}-server")["status"]["disruptionsAllowed"]

    release.set("replicaCount=2")
    first = wait_until(lambda: len(now := release.servers()) == 2 and now)
    for number in first:
        release.make_ready(number)
    wait_until(disruptions_allowed)

    release.set("settings.max_run_seconds=30")
    replaced(1, first)
    wait_until(lambda: not disruptions_allowed())
    assert "disruption budget" in release.evict(0)
    assert release.servers()[0] == first[0]
    release.make_ready(1)
    second = replaced(0, first)
    release.make_ready(0)
    wait_until(disruptions_allowed)
    assert not release.evict(1)
    replaced(1, second)


def test_turning_the_autoscaler_on_keeps_the_replicas_and_so_do_later_upgrades(cluster):
    release = Release(cluster, "tensorpier-fixed")
    release.set("replicaCount=5")
    release.set("autoscaling.enabled=true")
    assert release.replicas() == 5
    release.scale(7)
    release.set("autoscaling.enabled=true,settings.max_run_seconds=30")
    assert release.replicas() == 7


def test_a_release_that_began_with_the_autoscaler_leaves_the_replicas_to_it(cluster):
    release = Release(cluster, "tensorpier-scaled")
    release.set("autoscaling.enabled=true")
    release.set("autoscaling.enabled=true,settings.max_run_seconds=30")
    release.set("autoscaling.enabled=true")
    release.scale(3)
    run("helm", "rollback", release.name, env=cluster)
    assert release.replicas() == 3
