"""Stored uploads outlast a change to `upload_dir`."""

import asyncio
import time
from contextlib import ExitStack

import pytest

from tensorpier_server.store.database import Database, UploadRecord
from tensorpier_server.store.state_dir import StateDir


@pytest.mark.parametrize("later", ["link", "first/../first", "moved", "other", None])
def test_an_upload_is_kept_and_found(tmp_path, later):
    for name in ("first", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "first")
    with ExitStack() as closers:
        state = StateDir(tmp_path / "state", tmp_path / "first", closers)
        (folder := state.uploads_folder() / "tmp1").mkdir()
        (folder / "model.onnx").write_text("weights")
        record = UploadRecord(state.relative(folder), [("model.onnx", 7)], 7, None, None, "", {})
        asyncio.run(state.database.save_upload("alice", "net", record))
    if later == "moved":
        (tmp_path / "first").rename(tmp_path / "moved")
    with ExitStack() as closers:
        state = StateDir(tmp_path / "state", later and tmp_path / later, closers)
        assert (state.resolve(record.folder) / "model.onnx").read_text() == "weights"


def test_a_new_database_knows_when_it_was_made():
    before = time.time()
    assert before - 1 < Database(None).created() < time.time() + 1
