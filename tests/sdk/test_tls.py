"""The SDK and its command against a real server that requires client certificates."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

import tensorpier
from tensorpier.protocol.errors import Cause
from tests.support.arrays import assert_same_bits, floats
from tests.support.certificates import Authority
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.server import BIN


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def files(authority):
    return {"ca_file": authority.ca_file, **authority.client()._asdict()}


@pytest.fixture(scope="module")
def secured(authority):
    certificate, key = authority.server(hosts=["localhost"])
    settings = {"tls_cert": certificate, "tls_key": key, "tls_client_ca": authority.ca_file}
    with KeyedServer(key.parent, {"alice": {}}, **settings) as running:
        yield running


@pytest.fixture
def url(secured, door):
    return f"{door}s://localhost:{secured.ports[door]}"


@pytest.fixture(params=["sync", "async"])
def echo(request):
    def blocking(url, array, **options):
        with tensorpier.Client(url, key_of("alice"), **options) as pier, pier.put(array) as tensor:
            return tensor.numpy()

    async def awaiting(url, array, **options):
        async with tensorpier.AsyncClient(url, key_of("alice"), **options) as pier, await pier.put(array) as tensor:
            return await tensor.numpy()

    return blocking if request.param == "sync" else lambda *given, **options: asyncio.run(awaiting(*given, **options))


def test_shared_memory_is_offered_only_through_tls(secured, url, files):
    array = floats(2**18)
    with tensorpier.Client(url, key_of("alice"), **files) as pier, pier.put(array) as tensor:
        assert_same_bits(tensor.numpy(), array)
        assert any("memfd:tensorpier-local" in Path(f"/proc/{p.pid}/maps").read_text() for p in secured.serving())
    without_certificate = tensorpier.Client(url, key_of("alice"), ca_file=files["ca_file"], retries=0)
    with without_certificate, pytest.raises(tensorpier.OdlaError):
        without_certificate.put(array)


def test_mutual_tls(echo, url, files):
    assert_same_bits(echo(url, floats(100_000), **files), floats(100_000))


def test_one_file_may_hold_certificate_and_key(url, files, tmp_path):
    both = tmp_path / "both.pem"
    both.write_text(files["key_file"].read_text() + files["cert_file"].read_text())
    with tensorpier.Client(url, key_of("alice"), ca_file=str(files["ca_file"]), cert_file=str(both)) as pier:
        assert pier.usage()[0]["tenant"] == "alice"


def test_a_server_that_cannot_be_trusted_is_not_tried_again(echo, url, files, tmp_path):
    with pytest.raises(tensorpier.OdlaError, match="CERTIFICATE_VERIFY_FAILED") as unknown:
        echo(url, floats(1), **files | {"ca_file": Authority(tmp_path, "other").ca_file})
    with pytest.raises(tensorpier.OdlaError, match=r"Hostname|not valid for") as misnamed:
        echo(url.replace("localhost", "127.0.0.1"), floats(1), **files)
    assert unknown.value.cause is misnamed.value.cause is Cause.UNAUTHENTICATED


@pytest.fixture
def roots(authority, tmp_path, monkeypatch):
    """Sets OpenSSL's two variables to names in a folder of good and bad places for authorities."""
    ours, other = authority.ca_file.read_text(), Authority(tmp_path, "other").ca_file.read_text()
    damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    texts = {"bundle.pem": f"# Zoë's\n{other}\n{ours}", "damaged.pem": damaged, "unended.pem": other.strip()}
    texts |= {"hashed/ca.pem": ours, "unhashed/ca.pem": ours, "bad/00000000.0": damaged}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bad/00000001.0").symlink_to("absent")
    subprocess.run(["openssl", "rehash", tmp_path / "hashed"], check=True)
    monkeypatch.chdir(tmp_path)

    def choose(file, folders):
        monkeypatch.setenv("SSL_CERT_FILE", file)
        monkeypatch.setenv("SSL_CERT_DIR", folders)

    return choose


def test_both_schemes_trust_openssls_roots(echo, url, authority, roots):
    identity = authority.client("rooted")._asdict()
    for file, folders in [
        ("bundle.pem", ""),
        ("", "hashed"),
        ("unended.pem", "hashed"),
        ("damaged.pem", "no:bad:hashed"),
    ]:
        roots(file, folders)
        assert_same_bits(echo(url, floats(1), **identity), floats(1))


def test_both_schemes_trust_no_other_roots(echo, url, authority, roots):
    identity = authority.client("rooted")._asdict()
    for file, folders, options in [
        ("other.pem", "unhashed", {}),
        ("absent.pem", "absent", {}),
        ("damaged.pem", "", {}),
        ("bundle.pem", "hashed", {"ca_file": "other.pem"}),
    ]:
        roots(file, folders)
        with pytest.raises(tensorpier.OdlaError, match=r"CERTIFICATE_VERIFY_FAILED|SSL_CERT_FILE") as refused:
            echo(url, floats(1), **identity, **options)
        assert refused.value.cause is Cause.UNAUTHENTICATED


def test_without_any_roots_grpc_does_not_fall_back_on_its_own(secured, files, roots, monkeypatch):
    roots("absent.pem", "")
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(files["ca_file"]))  # a process reads it once
    options = [f"--cert-file={files['cert_file']}", f"--key-file={files['key_file']}", f"--key={key_of('alice')}"]
    command = [BIN / "tensorpier", "usage", f"--url=grpcs://localhost:{secured.ports['grpc']}", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "SSL_CERT_FILE" in done.stderr


def test_a_server_that_hangs_up_gets_the_likely_reason(echo, url, files, tmp_path):
    stranger = Authority(tmp_path, "other").client()._asdict()
    for options in ({}, stranger):
        with pytest.raises(tensorpier.OdlaError, match=r"(?i)client certificate|alert"):
            echo(url, floats(1), ca_file=files["ca_file"], retries=0, **options)
    with pytest.raises(tensorpier.UnavailableError, match="grpcs:// or https://"):
        echo(url.replace("s://", "://"), floats(1), retries=0)


def test_wrong_files_are_named_before_any_call(door, authority, files, tmp_path):
    (tmp_path / "junk.pem").write_text("junk")
    mistakes = {
        "cannot read ca_file .*absent.pem": {"ca_file": tmp_path / "absent.pem"},
        "junk.pem holds no PEM certificate": {"ca_file": tmp_path / "junk.pem"},
        "key_file needs the cert_file": {"key_file": files["key_file"]},
        "that certificate's private key": files | {"key_file": authority.client("second").key_file},
        "is encrypted": authority.client("locked", password=b"password")._asdict(),
        "^key_file must be the path of a PEM file, not its text$": files | {"key_file": files["key_file"].read_text()},
    }
    for phrase, options in mistakes.items():
        with pytest.raises(ValueError, match=phrase):
            tensorpier.Client(f"{door}s://localhost", **options)
    for name, file in files.items():
        with pytest.raises(ValueError, match=f"{name} is for TLS.*use {door}s://"):
            tensorpier.Client(f"{door}://localhost", **{name: file})


def test_the_key_shows_in_no_repr_and_no_error(url, files):
    with tensorpier.Client(url, "a wrong secret", **files) as pier, pytest.raises(tensorpier.OdlaError) as refused:
        pier.usage()
    assert refused.value.cause is Cause.UNAUTHENTICATED
    endpoint = pier._transport._link.endpoint if url.startswith("http") else pier._transport._endpoint
    assert "secret" not in repr([refused.value, pier, vars(pier), endpoint])


def test_the_command_takes_the_files(secured, files):
    options = [f"--{name.replace('_', '-')}={file}" for name, file in files.items()]
    url = f"https://localhost:{secured.ports['http']}"
    command = [BIN / "tensorpier", "usage", "--json", "--url", url, "--key", key_of("alice"), *options]
    assert json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)[0]["tenant"] == "alice"
