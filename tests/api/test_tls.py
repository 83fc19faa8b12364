"""TLS on both doors, as stock clients meet it."""

import http.client
import shutil
import signal
import ssl
import subprocess

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.certificates import Authority
from tests.support.server import BIN, FREE_PORTS, Server, wait_until


def is_served(server, door, authority, identity=None, secure=True):
    try:
        if door == "grpc":
            files = {"certificate_chain": identity.cert_file, "private_key": identity.key_file} if identity else {}
            options = [("grpc.use_local_subchannel_pool", 1)]
            with tritonclient.grpc.InferenceServerClient(
                server.address(door), ssl=secure, root_certificates=authority.ca_file, channel_args=options, **files
            ) as client:
                return client.is_model_ready("colours")
        context = ssl.create_default_context(cafile=authority.ca_file)
        if identity:
            context.load_cert_chain(*identity)
        address = server.address(door)
        connection = (
            http.client.HTTPSConnection(address, context=context) if secure else http.client.HTTPConnection(address)
        )
        connection.request("GET", "/v2/models/colours/ready")
        return connection.getresponse().status == 200
    except (InferenceServerException, OSError, http.client.HTTPException):
        return False


def test_mutual_tls_and_the_rotation_of_its_certificates(tmp_path):
    def install(authority):
        for source, name in zip([*authority.server(), authority.ca_file], names, strict=True):
            shutil.copy(source, tmp_path / name)

    def reload(outcome):
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: outcome in server.log())

    def only_serves(trusted, other):
        for door in ("http", "grpc"):
            assert is_served(server, door, trusted, trusted.client())
            assert not is_served(server, door, trusted)
            assert not is_served(server, door, trusted, other.client())
            assert not is_served(server, door, other, other.client())
            assert not is_served(server, door, trusted, trusted.client(), secure=False)

    names = ("tls-cert", "tls-key", "tls-client-ca")
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    install(old)
    with Server("--example", *(f"--{name}={tmp_path / name}" for name in names)) as server:
        assert "https://" in server.log()
        only_serves(old, new)
        shutil.copy(new.server().key_file, tmp_path / "tls-key")
        reload("the old one stays: tls_cert and tls_key must be a matching")
        only_serves(old, new)
        install(new)
        reload("is reloaded")
        only_serves(new, old)


@pytest.mark.parametrize("fault", ["tls_key", "tls_client_ca"])
def test_a_file_that_tls_cannot_use_stops_the_start(tmp_path, fault):
    identity = Authority(tmp_path).client(password=b"secret" if fault == "tls_key" else None)
    flags = [f"--tls-cert={identity.cert_file}", f"--tls-key={identity.key_file}", f"--tls-client-ca={__file__}"]
    done = subprocess.run(
        [BIN / "tensorpier-server", *flags], env=FREE_PORTS, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, fault in done.stderr, "Traceback" in done.stderr) == (1, True, False)
