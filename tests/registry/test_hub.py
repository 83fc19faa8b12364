"""`hf://` sources, against a stand-in hub on loopback. The example's test downloads from the real one."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.registry.hub import fetch
from tests.registry.test_checkpoints import BARE, CLONE, NEEDED, contents, snapshot
from tests.support.arrays import floats
from tests.support.keyed_server import refusal
from tests.support.onnx_models import FLOAT, model, node, value
from tests.support.server import Server

SOURCE = "hf://owner/repo/onnx/model.onnx"


class Hub(ThreadingHTTPServer):
    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commits = {}, {}
        self.refusals = []  # a status and its headers, for each of the next requests
        self.cuts = 0  # how many of the next downloads end early
        self.tokens = []
        self.documents = {}  # of its API, by path
        self._scratch = scratch

    def publish(self, weights, branch="main", repository="owner/repo"):
        commit = hashlib.sha1(weights.tobytes()).hexdigest()
        (folder := self._scratch / commit).mkdir()
        built = model([node("Add", ["x", "w"], ["y"])], [value("x", FLOAT, [1])], [value("y", FLOAT, None)], w=weights)
        onnx.save(built, folder / "model.onnx", save_as_external_data=True, location="model.onnx_data")
        for revision in (branch, commit):
            for file in folder.iterdir():
                path = f"/{repository}/resolve/{revision}/onnx/{file.name}"
                self.files[path], self.commits[path] = file.read_bytes(), commit

    def publish_files(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        listing = [{"type": "file", "path": name, "size": len(text), "oid": commit} for name, text in files.items()]
        self.documents[f"/api/models/owner/whole/tree/{commit}"] = listing
        self.documents[f"/api/models/owner/whole/revision/{branch}"] = {"id": "owner/whole", "sha": commit}
        for name, text in files.items():
            path = f"/owner/whole/resolve/{commit}/{name}"
            self.files[path], self.commits[path] = text.encode(), commit


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, unquote(self.path)
        hub.tokens.append(self.headers["Authorization"])
        content, status, headers = b"", 404, {"X-Error-Code": "EntryNotFound"}
        if "/resolve/" in path and hub.refusals:
            status, headers = hub.refusals.pop(0)
        elif (document := hub.documents.get(path.partition("?")[0])) is not None:
            content, status, headers = json.dumps(document).encode(), 200, {}
        elif path in hub.files:
            content, status = hub.files[path], 200
            headers = {"X-Repo-Commit": hub.commits[path], "ETag": hashlib.sha256(content).hexdigest()}
        self.send_response(status)
        for name, text in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, text)
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if content and self.server.cuts:
            self.server.cuts -= 1
            content = content[:-1]
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as serving:
        threading.Thread(target=serving.serve_forever, args=[0.01], daemon=True).start()
        serving.publish(floats(5000))
        yield serving
        serving.shutdown()


@pytest.fixture
def fetching(hub, tmp_path, monkeypatch):
    """Points this process at the hub, and takes the pauses out of its retries."""
    template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, setting in {"ENDPOINT": hub.address, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
        monkeypatch.setattr(constants, name, setting)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_example")
    monkeypatch.setattr(time, "sleep", lambda _: None)


def weights_of(path):
    return np.fromfile(path.with_name("model.onnx_data"), np.float32)


@pytest.mark.slow
def test_a_download_shows_progress_brings_its_weights_and_is_cached(hub, tmp_path):
    env = {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path / "cache")}
    hub.publish(2 * floats(5000), "v2")
    source = "--model=added=hf://owner/repo@v2/onnx/model.onnx"
    with Server(source, "--model=absent=hf://owner/repo/nope.onnx", "--model=short=hf://repo", env=env) as server:
        assert server.client("grpc").infer("added", {"x": [1]})["y"][-1] == 9999
        assert "model.onnx_data: 100%" in server.log()
        assert "model 'absent' failed to load: cannot download nope.onnx from owner/repo" in server.log()
        assert "model 'short' failed to load: 'hf://repo' is not of the form" in server.log()
    hub.files.clear()
    with Server(source, env=env) as server:
        assert server.client("grpc").infer("added", {"x": [1]})["y"][-1] == 9999


@pytest.mark.usefixtures("fetching")
class TestFetching:
    @pytest.mark.parametrize(
        ("written", "branch", "repository"),
        [
            ("HF://models/owner/repo@v2", "v2", "owner/repo"),
            ("hf://owner/repo@refs/pr/1", "refs/pr/1", "owner/repo"),
            ("hf://owner/repo@team%2Fnext", "team/next", "owner/repo"),
            ("hf://spaces/owner/demo", "main", "spaces/owner/demo"),
        ],
    )
    def test_a_source_is_read_as_the_hub_reads_it(self, hub, written, branch, repository):
        hub.publish(floats(700), branch, repository)
        assert len(weights_of(fetch(f"{written}/onnx/model.onnx", False))) == 700
        assert "Bearer hf_example" in hub.tokens

    @pytest.mark.parametrize("written", ["owner", "own er/repo/m.onnx", "owner/repo/../m.onnx", "buckets/a/b/m"])
    def test_a_malformed_source_is_refused(self, written):
        refusal(OdlaStatus.INVALID_PARAM, fetch, f"hf://{written}", False)

    @pytest.mark.parametrize(
        ("code", "headers", "status", "phrase"),
        [
            (404, {"X-Error-Code": "EntryNotFound"}, OdlaStatus.FILE_NOT_EXIST, "no such file"),
            (404, {"X-Error-Code": "RevisionNotFound"}, OdlaStatus.FILE_NOT_EXIST, "no such revision"),
            (401, {"X-Error-Code": "RepoNotFound"}, OdlaStatus.FILE_NOT_EXIST, "or it is private"),
            (403, {"X-Error-Code": "GatedRepo"}, OdlaStatus.FILE_NOT_EXIST, "gated"),
            (403, {}, OdlaStatus.UNRECOVERABLE_ERR, "403 Forbidden; check the server's HF_TOKEN"),
            (429, {}, OdlaStatus.UNRECOVERABLE_ERR, "429 Too Many Requests"),
            (503, {}, OdlaStatus.UNRECOVERABLE_ERR, "503 Service Unavailable"),
        ],
    )
    def test_a_refusal_gives_the_hubs_reason(self, hub, code, headers, status, phrase):
        hub.refusals = [(code, headers)] * 20
        assert phrase in refusal(status, fetch, SOURCE, False)

    def test_a_passing_rate_limit_and_a_cut_download_are_tried_again(self, hub):
        hub.refusals, hub.cuts = [(429, {"Retry-After": 1})] * 3, 2
        assert np.array_equal(weights_of(fetch(SOURCE, False)), floats(5000))
        assert (hub.refusals, hub.cuts) == ([], 0)

    def test_a_download_that_never_ends_whole_is_not_cached(self, hub):
        hub.cuts = 100
        assert "complete message body" in refusal(OdlaStatus.UNRECOVERABLE_ERR, fetch, SOURCE, False)
        hub.cuts = 0
        assert np.array_equal(weights_of(fetch(SOURCE, False)), floats(5000))

    def test_offline_only_the_cache_serves(self, monkeypatch):
        cached = fetch(SOURCE, False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert fetch(SOURCE, True) == cached
        assert "HF_HUB_OFFLINE" in refusal(OdlaStatus.FILE_NOT_EXIST, fetch, "hf://owner/other/m.onnx", False)

    def test_only_a_refresh_follows_the_branch_and_it_outlasts_an_outage(self, hub):
        fetch(SOURCE, False)
        hub.publish(floats(700))
        assert [len(weights_of(fetch(SOURCE, refresh))) for refresh in (False, True)] == [5000, 700]
        hub.refusals = [(503, {})] * 20
        assert len(weights_of(fetch(SOURCE, True))) == 700

    def test_a_model_and_its_weights_come_from_one_commit(self, hub):
        fetch(SOURCE, False).with_name("model.onnx_data").unlink()  # as after a stop between the two downloads
        hub.publish(floats(700))
        path = fetch(SOURCE, False)
        assert onnx.load(path, load_external_data=False).graph.initializer[0].dims == [700]
        assert len(weights_of(path)) == 700

    def test_a_cache_that_cannot_be_written_is_named(self, tmp_path):
        (tmp_path / "cache").touch()
        assert str(tmp_path / "cache") in refusal(OdlaStatus.UNRECOVERABLE_ERR, fetch, SOURCE, False)


@pytest.mark.usefixtures("fetching")
class TestWholeModels:
    @staticmethod
    def cached(config):
        return {str(file.relative_to(config.parent)) for file in config.parent.rglob("*") if file.is_file()}

    def test_only_what_is_needed_is_downloaded_and_a_snapshot_links_to_it(self, hub, tmp_path):
        hub.publish_files({**CLONE, "onnx/model.onnx": "x"})
        config = fetch("hf://owner/whole", False)
        assert self.cached(config) == set(NEEDED)
        taken = snapshot("hf://owner/whole", tmp_path)
        assert taken.file.path.with_name("model.safetensors").samefile(config.with_name("model.safetensors"))
        assert "tokenizer_x.py" in self.cached(fetch("hf://owner/whole", False, with_code=True))
        shutil.rmtree(tmp_path / "cache")
        assert contents(taken) == NEEDED

    @pytest.mark.parametrize("written", ["@v2/small/", "@v2/small/config.json"])
    def test_a_folder_of_a_revision(self, hub, written):
        hub.publish_files({"config.json": "{}", **{f"small/{name}": text for name, text in CLONE.items()}}, "v2")
        assert self.cached(fetch(f"hf://owner/whole{written}", False)) == set(NEEDED)

    def test_the_cache_serves_until_a_load_request_finds_a_newer_commit(self, hub):
        hub.publish_files(BARE)
        first = fetch("hf://owner/whole", False)
        hub.publish_files({**BARE, "model.safetensors": "newer"})
        hub.tokens.clear()
        assert (fetch("hf://owner/whole", False), hub.tokens) == (first, [])
        newer = fetch("hf://owner/whole", True)
        assert newer.with_name("model.safetensors").read_text() == "newer"
        assert fetch("hf://owner/whole", False) == newer

    def test_a_partial_download_is_completed(self, hub):
        hub.publish_files(CLONE)
        (fetch("hf://owner/whole", False).parent / "1_Pooling/config.json").unlink()
        assert self.cached(fetch("hf://owner/whole", False)) == set(NEEDED)

    @pytest.mark.parametrize("refresh", [False, True])
    def test_offline_the_cache_serves_whoever_filled_it(self, hub, tmp_path, monkeypatch, refresh):
        hub.publish_files(CLONE)
        config = fetch("hf://owner/whole", False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert fetch("hf://owner/whole", refresh) == config
        shutil.rmtree(tmp_path / "cache/models--owner--whole/tensorpier-listings-1")
        assert fetch("hf://owner/whole", refresh) == config
        assert "HF_HUB_OFFLINE" in refusal(OdlaStatus.FILE_NOT_EXIST, fetch, "hf://owner/other", refresh)

    @pytest.mark.parametrize(
        ("files", "words"),
        [({"config.json": "{}", "onnx/model.onnx": "x"}, "'onnx/model.onnx'"), ({"q4.gguf": "x"}, "GGUF")],
    )
    def test_a_repository_without_weights_says_what_it_has(self, hub, files, words):
        hub.publish_files(files)
        with pytest.raises(OdlaError, match=words):
            fetch("hf://owner/whole", False)
