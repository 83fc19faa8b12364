"""Runs the image that `make test-image` built, as `docker run --read-only` would, in namespaces of its own."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from tensorpier_server.api.http.monitoring_routes import FILES
from tests.deploy.programs import Program, new_host, run, serves_a_model_and_an_op
from tests.support.certificates import Authority
from tests.support.server import wait_until

pytestmark = pytest.mark.image

KEY = "open-sesame"
# Its arguments: the root, a folder for /models, a file for /proc/cpuinfo, the volumes' mode, and then the command.
ENTER = """
mount --bind -o ro "$1" "$1"
cd "$1"
mount -t proc proc proc
mount --bind -o ro /sys sys
mount --bind -o ro "$2" models
mount --bind "$3" proc/cpuinfo
for volume in tmp var/lib/tensorpier; do mount -t tmpfs -o "$4" tmpfs $volume; done
mount -t tmpfs -o mode=755 tmpfs dev
for node in null zero urandom; do touch dev/$node; mount --bind /dev/$node dev/$node; done
mkdir dev/shm
mount -t tmpfs -o size=64m tmpfs dev/shm
shift 4
exec "$@"
"""


def buildah(*arguments):
    storage = os.environ["IMAGE_STORAGE"]
    return run("buildah", f"--root={storage}/root", f"--runroot={storage}/run", "--storage-driver=vfs", *arguments)


class Image:
    def __init__(self, root):
        self.root = root
        self.config = json.loads(buildah("inspect", "--type=image", "localhost/tensorpier"))["Docker"]["config"]

    def start(self, folder, *flags, env=(), cpuinfo=None, tmp="rw", port=8000, user=None):
        """`folder` becomes /models."""
        host = new_host()
        folder.chmod(0o755)
        (folder / ".cpuinfo").write_text(cpuinfo or Path("/proc/cpuinfo").read_text())
        variables = ["env", "-i", *self.config["Env"], f"TENSORPIER_HOST={host}", *env]
        command = [*variables, "chroot", f"--userspec={user or self.config['User']}", ".", *self.config["Entrypoint"]]
        enter = ["sh", "-ec", ENTER, "sh", self.root, folder, folder / ".cpuinfo", tmp]
        namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
        return Container([*namespaces, *enter, *command, *(flags or self.config["Cmd"])], host, port, self, variables)


class Container(Program):
    def __init__(self, command, host, port, image, variables):
        super().__init__(command, host, port)
        self._config, self._variables = image.config, variables

    def first_process(self):
        return wait_until(psutil.Process(self.process.pid).children)[0]

    def stop(self):
        if self.process.poll() is None:
            self.first_process().send_signal(signal.SIGTERM)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def execute(self, *command):
        user, group = self._config["User"].split(":")
        enter = ["nsenter", f"--target={self.first_process().pid}", "--mount", "--pid", "--root", "--wd"]
        enter += [f"--setuid={user}", f"--setgid={group}"]
        return subprocess.run([*enter, *self._variables, *command], capture_output=True, text=True)

    def health(self):
        return self.execute(*self._config["Healthcheck"]["Test"][1:])


@pytest.fixture(scope="module")
def image():
    container = buildah("from", "--pull-never", "localhost/tensorpier").strip()
    yield Image(Path(buildah("mount", container).strip()))
    buildah("rm", container)


def test_it_is_small_and_keeps_nothing_of_the_builder(image):
    megabytes = int(run("du", "--summarize", "--bytes", image.root).split()[0]) / 1e6
    print(f"The image holds {megabytes:.0f} MB.")
    assert megabytes < 700
    assert not [
        path for path in ("etc/pip.conf", "source", "usr/bin/pip", "usr/bin/gcc") if (image.root / path).exists()
    ]
    assert not [variable for variable in image.config["Env"] if re.match("PIP_|.*_proxy", variable, re.IGNORECASE)]
    assert "/var/lib/tensorpier" in image.config["Volumes"]
    assert "TENSORPIER_HOST=0.0.0.0" in image.config["Env"]


def test_it_serves_as_its_own_user_on_a_read_only_root_and_drains(image, few_models, tmp_path):
    with image.start(tmp_path, env=[f"TENSORPIER_KEY={KEY}"]) as container:
        container.wait_for()
        assert {each.uids().effective for each in container.first_process().children(recursive=True)} == {10001}
        assert "Read-only file system" in container.execute("touch", "/var/tmp/file").stderr
        assert container.health().returncode == 0
        serves_a_model_and_an_op(container, KEY)
        assert {path: container.http("GET", path).body for path in FILES} == {
            path: file.read_bytes() for path, file in FILES.items()
        }
        assert (
            "colours" in container.execute("tensorpier", "top", f"--url={container.url('grpc')}", f"--key={KEY}").stdout
        )
        twice_dev_shm = np.arange(2**25, dtype=np.float32)
        for door in ("http", "grpc"):
            with container.client(door, key=KEY) as pier:
                name = pier.upload(few_models / "identity.onnx")
                assert np.array_equal(pier.infer(name, {"x": twice_dev_shm})["y"], twice_dev_shm)
        assert "state.sqlite" in container.execute("ls", "/var/lib/tensorpier/8000").stdout
        assert container.stop() == 0
    assert "draining" in container.log()
    assert not re.search("compiling|compiler|WARNING|Traceback", container.log())


def test_on_another_cpu_and_as_another_user_it_compiles_nothing_and_needs_nowhere_to_write(image, tmp_path):
    older = re.sub(r" avx512\w+", "", Path("/proc/cpuinfo").read_text()).replace("model name\t:", "model name\t: Old")
    (tmp_path / ".server.toml").write_text("http_port = 9000\nexample = true\nallow_anonymous = true")
    flags = ["--config", "/models/.server.toml"]
    with image.start(tmp_path, *flags, cpuinfo=older, tmp="ro", port=9000, user="1000670000:0") as container:
        container.wait_for()
        assert container.health().returncode == 0
        serves_a_model_and_an_op(container, None)
        pixels, weights = np.ones((1, 8, 16, 16), np.float32), np.ones((32, 8, 3, 3), np.float32)
        with container.client("http") as pier:
            np.testing.assert_allclose(pier.run_op("conv2d", [pixels, weights])[0], 72, rtol=1e-4)
    assert re.search("kernels for (x86-64-v3|generic)", container.log())
    assert "state   temporary" in container.log()
    assert not re.search("compiling|compiler|WARNING(?!.*state_dir)|Traceback", container.log())


def test_its_health_check_follows_a_flag_and_tls_and_fails_when_it_is_not_ready(image, tmp_path):
    identity = Authority(tmp_path).server()
    tls = [f"--tls-cert=/models/{identity.cert_file.name}", f"--tls-key=/models/{identity.key_file.name}"]
    flags = [*tls, "--http-port", "9100", "--drain-delay-seconds=300"]
    with image.start(tmp_path, *flags, env=[f"TENSORPIER_KEY={KEY}", "TENSORPIER_HTTP_PORT=9000"]) as container:
        wait_until(lambda: "is ready" in container.log(), seconds=120)
        assert container.health().returncode == 0
        container.first_process().terminate()
        failed = wait_until(lambda: (done := container.health()).returncode and done)
        assert failed.returncode == 1
        assert "shutting down" in failed.stderr
        container.first_process().kill()
        container.process.wait(60)


def test_it_will_not_start_without_a_key(image, tmp_path):
    with image.start(tmp_path, "--host=0.0.0.0") as container:
        assert container.process.wait(60) == 1
    assert "TENSORPIER_KEY" in container.log()
