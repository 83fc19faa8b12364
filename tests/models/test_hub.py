"""`hf://` sources, against a stand-in hub on loopback. The example's test downloads from the real one."""

import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from tests.support.arrays import floats
from tests.support.onnx_models import FLOAT, model, node, value
from tests.support.server import Server


class HubHandler(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        super().end_headers()


@pytest.fixture
def hub(tmp_path):
    files = tmp_path / "hub/owner/repo/resolve/v2/onnx"
    files.mkdir(parents=True)
    built = model([node("Add", ["x", "w"], ["y"])], [value("x", FLOAT, [1])], [value("y", FLOAT, None)], w=floats(5000))
    onnx.save(built, files / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(HubHandler, directory=tmp_path / "hub")) as serving:
        threading.Thread(target=serving.serve_forever, daemon=True).start()
        yield serving
        serving.shutdown()


def test_a_download_shows_progress_brings_its_weights_and_is_cached(hub, tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
    source = "--model=added=hf://owner/repo@v2/onnx/model.onnx"
    with Server(source, "--model=absent=hf://owner/repo/nope.onnx", "--model=short=hf://repo", env=env) as server:
        assert server.client("grpc").infer("added", {"x": [1]})["y"][-1] == 5000
        assert "model.onnx_data: 100%" in server.log()
        assert "model 'absent' failed to load: cannot download nope.onnx from owner/repo" in server.log()
        assert "model 'short' failed to load: 'hf://repo' is not of the form" in server.log()
    (tmp_path / "hub").rename(tmp_path / "gone")
    with Server(source, env=env) as server:
        assert server.client("grpc").infer("added", {"x": [1]})["y"][-1] == 5000
