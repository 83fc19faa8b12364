import os
import subprocess

import pytest

from tests.deploy.programs import Program, new_host, run
from tests.support import onnx_models
from tests.support.certificates import Authority
from tests.support.server import wait_until


@pytest.fixture(scope="session")
def few_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx_models.save(onnx_models.identity(), folder / "identity.onnx")
    onnx_models.save(onnx_models.spin(), folder / "spin.onnx")
    return folder


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A real API server, which has no nodes. Gives the variables with which kubectl and helm reach it."""
    folder, host = tmp_path_factory.mktemp("cluster"), new_host()
    authority = Authority(folder)
    identity = authority.server(hosts=[host])
    (folder / "tokens").write_text("test-token,tester,1,system:masters\n")
    store, peer = f"http://{host}:2379", f"http://{host}:2380"
    etcd = ["etcd", f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    api = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--bind-address={host}",
        f"--advertise-address={host}",
        "--endpoint-reconciler-type=none",
        f"--tls-cert-file={identity.cert_file}",
        f"--tls-private-key-file={identity.key_file}",
        f"--token-auth-file={folder}/tokens",
        f"--service-account-key-file={identity.cert_file}",
        f"--service-account-signing-key-file={identity.key_file}",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=192.0.2.0/24",
        "--disable-admission-plugins=ServiceAccount",  # no controller is there to make the default one
    ]
    env = {"KUBECONFIG": f"{folder}/config", "KUBECACHEDIR": f"{folder}/cache"}
    for setting in (
        ["set-cluster", "test", f"--server=https://{host}:6443", f"--certificate-authority={authority.ca_file}"],
        ["set-credentials", "test", "--token=test-token"],
        ["set-context", "test", "--cluster=test", "--user=test", "--namespace=team"],
        ["use-context", "test"],
    ):
        run("kubectl", "config", *setting, env=env)
    with Program(etcd, host), Program(api, host) as server:

        def is_up():
            assert server.process.poll() is None, server.log()
            return not subprocess.run(
                ["kubectl", "get", "--raw=/readyz"], env=os.environ | env, capture_output=True
            ).returncode

        wait_until(is_up, seconds=180)
        run("kubectl", "create", "namespace", "team", env=env)
        rules = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        run("kubectl", "label", "namespace", "team", *rules, env=env)
        yield env
        server.process.kill()
