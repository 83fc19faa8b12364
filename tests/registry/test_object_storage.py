"""Models in buckets, against moto's S3 server and a GCS emulator on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import onnx
import pytest

from tensorpier import OdlaError
from tensorpier_server.common import store_urls
from tensorpier_server.common.store_urls import parse_store_url
from tensorpier_server.registry.sources import Sources
from tensorpier_server.settings import SettingsError, load_settings
from tensorpier_server.spec.model_settings import ModelTable
from tests.registry.test_model_control import change, factor, ready
from tests.support.onnx_models import scale
from tests.support.server import Server, free_port, wait_until

SECRET = "dummy-secret"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Without these the libraries would ask a cloud's metadata service for credentials."""
    variables = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"AWS_DEFAULT_REGION": "us-east-1", "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{free_port()}"}
    variables |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


def start_s3(port):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    client, bucket = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}"), f"bucket-{port}"
    client.create_bucket(Bucket=bucket)
    return SimpleNamespace(
        url=f"s3://127.0.0.1:{port}/{bucket}",
        put=lambda key, body=b"": client.put_object(Bucket=bucket, Key=key, Body=body),
        delete=lambda key: client.delete_object(Bucket=bucket, Key=key),
        stop=server.stop,
    )


def start_gcs(address):
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", int(address.rpartition(":")[2]), in_memory=True, default_bucket="bucket")
    server.start()
    upload, objects = f"{address}/upload/storage/v1/b/bucket/o", f"{address}/storage/v1/b/bucket/o"

    def put(key, body=b""):
        binary = {"Content-Type": "application/octet-stream"}
        httpx.post(upload, params={"uploadType": "media", "name": key}, content=body, headers=binary).raise_for_status()

    return SimpleNamespace(
        url="gs://bucket", put=put, delete=lambda key: httpx.delete(f"{objects}/{quote(key, '')}"), stop=server.stop
    )


@pytest.fixture(params=["s3", "gs"])
def store(request, only_loopback):
    started = start_s3(free_port()) if request.param == "s3" else start_gcs(only_loopback["STORAGE_EMULATOR_HOST"])
    yield started
    started.stop()


def held(folder):
    return {str(path.relative_to(folder)): path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_copy_follows_the_bucket(store, tmp_path):
    if store.url.startswith("s3"):  # the emulator keeps objects as files, and so cannot hold these
        for key in ("models/", "models/net/", "models/net/1", "models/net/1/", "models/net/../../../escaped"):
            store.put(key)
    for key in ("models/README.md", "models-old/other/1/model.onnx"):
        store.put(key, b"first")
    for key in ("net/1/model.onnx", "net/1/deep/er/a b#1.txt", "network/1/model.onnx"):
        store.put(f"models/{key}", b"first")
    sources = Sources([parse_store_url(f"{store.url}/models/")], {}, lambda: tmp_path)
    assert sources.names() == ["net", "network"]
    folder = sources.locate("net", refresh=False).folder
    before = held(folder)
    assert sorted(before) == ["1/deep/er/a b#1.txt", "1/model.onnx"]
    assert len(held(tmp_path)) == 2
    store.put("models/net/2/model.onnx", b"first")
    store.delete("models/net/1/deep/er/a b#1.txt")
    assert list(sources.locate("net", refresh=True).files) == ["1", "2"]
    assert held(folder) == {"1/model.onnx": before["1/model.onnx"], "2/model.onnx": held(folder)["2/model.onnx"]}
    store.put("models/net/2/model.onnx", b"later")
    assert sources.locate("net", refresh=True).files["2"].read_bytes() == b"later"


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_reload_keeps_the_copies_and_needs_a_new_bucket_to_be_there(store, tmp_path):
    for key in ("a/net/1/model.onnx", "a/net/2/model.onnx", "b/other.onnx"):
        store.put(key, b"first")
    first, second, absent = (parse_store_url(store.url + end) for end in ("/a", "/b", "-absent"))
    before = Sources([first], {}, lambda: tmp_path)
    before.names()
    files = before.locate("net", refresh=False).files
    after = before.changed_to([first, second], {})
    assert (after.known_names(), after.unreachable()) == (["net", "other"], [])
    assert (after.differs_for("net", before), after.differs_for("other", before)) == (False, True)
    assert after.locate("net", refresh=False, pinned="1").files == {"1": files["1"]}
    with pytest.raises(OdlaError, match="-absent"):
        after.changed_to([absent], {})


@pytest.mark.slow
def test_named_sources_are_files_with_their_weights_or_folders(store, tmp_path):
    onnx.save(scale(2), tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    for name in ("net.onnx", "net.data"):
        store.put(f"a/{name}", (tmp_path / name).read_bytes())
    keys = {"file": "a/net.onnx", "folder": "a", "whole": "", "absent": "b"}
    tables = {name: ModelTable(source=f"{store.url}/{key}") for name, key in keys.items()}
    sources = Sources([], tables, lambda: tmp_path)
    for name in ("file", "folder"):
        assert sorted(held(sources.locate(name, refresh=False).files["1"].parent)) == ["net.data", "net.onnx"]
    store.put("1/model.onnx", b"model")
    assert sources.locate("whole", refresh=False).files["1"].read_bytes() == b"model"
    with pytest.raises(OdlaError, match="nothing at 'b'"):
        sources.locate("absent", refresh=False)


@pytest.mark.slow
def test_a_server_outlasts_its_stores_outages(only_loopback):
    port = free_port()
    flags = [f"--model-repository=s3://http://127.0.0.1:{port}/bucket-{port}/models", "--model-control-mode=poll"]
    with Server(*flags, "--repository-poll-secs=0.2", env=only_loopback) as server:
        assert ready(server) == []
        store = start_s3(port)
        try:
            store.put("models/net/1/model.onnx", scale(2).SerializeToString())
            wait_until(lambda: factor(server, "net") == 2)
            store.put("models/net/2/model.onnx", scale(3).SerializeToString())
            wait_until(lambda: factor(server, "net") == 3)
        finally:
            store.stop()
        refusal = change(server, "net", "load")
        assert (refusal.code, "cannot read s3://" in refusal.json()["error"]) == (503, True)
        assert (ready(server), factor(server, "net")) == (["net", "net"], 3)
        assert SECRET not in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_refusal_is_named_without_the_stores_text(scheme, monkeypatch, tmp_path, caplog):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"<Error><Code>SignatureDoesNotMatch</Code><Message>{SECRET}</Message></Error>".encode()
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for variable in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{server.server_port}")
        sources = Sources([parse_store_url(f"{scheme}://bucket/models")], {}, lambda: tmp_path)
        assert sources.names() == []
        server.shutdown()
    assert ("access is denied" in caplog.text, SECRET in caplog.text) == (True, False)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("s3://bucket", ("", "bucket", "")),
        ("s3://minio:9000/bucket/a//b@2/", ("http://minio:9000", "bucket", "a/b@2")),
        ("S3://https://minio:443/bucket/a", ("https://minio:443", "bucket", "a")),
        ("gs://my.bucket/a", ("", "my.bucket", "a")),
    ],
)
def test_addresses(text, parts):
    assert parse_store_url(text)[1:] == parts


@pytest.mark.parametrize(
    "text",
    ["s3://id:hunter2@host:1/b", "s3://id:hun/hunter2@b", "s3://b/a?sig=hunter2", "gs://b/../hunter2", "as://hunter2"],
)
def test_a_wrong_address_is_refused_and_not_repeated(text):
    with pytest.raises(SettingsError) as caught:
        load_settings({"models": [text]})
    assert "hunter2" not in str(caught.value)


def test_a_missing_package_is_named_with_its_cure(monkeypatch):
    monkeypatch.setattr(store_urls, "find_spec", lambda _: None)
    with pytest.raises(SettingsError, match=r"gcsfs: pip install 'tensorpier\[gcs\]'"):
        load_settings({"model": ["net=gs://bucket/net.onnx"]})
