"""The SDK's side of an upload: which files it sends, what it shows, and how it gives up."""

import asyncio
import os
import sys

import pytest

import tensorpier
from tensorpier import OdlaStatus
from tensorpier._model_files import ModelFile, find_model
from tests.support.keyed_server import refusal, usage


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def found(path):
    name, files = find_model(path)
    return name, {file.path: file.read(0, 100).decode() for file in files}


@pytest.fixture
def model(tmp_path):
    write(tmp_path, "[bold]half.onnx")
    return tmp_path / "[bold]half.onnx"


def test_a_file_goes_with_its_weights_even_as_links(tmp_path):
    write(tmp_path, "blobs/1", "blobs/2", "other.onnx_data")
    (tmp_path / "bert.v2.onnx").symlink_to("blobs/1")
    (tmp_path / "bert.v2.onnx_data").symlink_to("blobs/2")
    assert found(tmp_path / "bert.v2.onnx") == ("bert.v2", {"model.onnx": "blobs/1", "bert.v2.onnx_data": "blobs/2"})


def test_a_folder_goes_without_what_is_hidden(tmp_path, monkeypatch):
    write(tmp_path / ".cache/ranker", "config.pbtxt", "1/model.onnx", "1/.DS_Store", ".git/config")
    monkeypatch.chdir(tmp_path / ".cache/ranker")
    assert found(".") == ("ranker", {"1/model.onnx": "1/model.onnx", "config.pbtxt": "config.pbtxt"})


def test_what_cannot_be_sent_is_named(pier, tmp_path):
    write(tmp_path, "model.pt2", "empty/.hidden", "piped/model.onnx")
    os.mkfifo(tmp_path / "piped/weights")
    assert "absent.onnx" in refusal(OdlaStatus.FILE_NOT_EXIST, pier.upload, tmp_path / "absent.onnx")
    mistakes = {"model.pt2": "neither an .onnx file", "empty": "holds no files", "piped": "weights is not a regular"}
    for name, phrase in mistakes.items():
        assert phrase in refusal(OdlaStatus.INVALID_PARAM, pier.upload, tmp_path / name)


def test_a_file_that_changes_cancels_the_upload(pier, model, monkeypatch):
    def truncate_and_read(file, *place):
        model.write_text("")
        return read(file, *place)

    before, read = usage(pier)["memory_bytes"], ModelFile.read
    monkeypatch.setattr(ModelFile, "read", truncate_and_read)
    assert "changed size" in refusal(OdlaStatus.INVALID_PARAM, pier.upload, model)
    assert usage(pier)["memory_bytes"] == before


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_ctrl_c_cancels_the_upload_and_a_terminal_sees_a_bar(server, model, monkeypatch, capsys, terminal, progress):
    def interrupt(_):
        assert usage(pier)["memory_bytes"] > before
        raise KeyboardInterrupt

    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with server.client("grpc") as pier:
        before = usage(pier)["memory_bytes"]
        monkeypatch.setattr(pier._dialect, "finish_upload", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pier.upload(model, progress=progress)
        assert usage(pier)["memory_bytes"] == before
    out, err = capsys.readouterr()
    assert out == ""
    assert "loading [bold]half" in err and "15/15 bytes" in err if terminal and progress else err == ""


def test_a_cancelled_task_cancels_its_upload(server, pier, door, model, monkeypatch):
    async def scenario():
        def cancel_and_read(*_):
            task.get_loop().call_soon_threadsafe(task.cancel)
            return b""

        monkeypatch.setattr(ModelFile, "read", cancel_and_read)
        async with tensorpier.AsyncClient(server.url(door)) as client:
            task = asyncio.create_task(client.upload(model))
            with pytest.raises(asyncio.CancelledError):
                await task

    before = usage(pier)["memory_bytes"]
    asyncio.run(scenario())
    assert usage(pier)["memory_bytes"] == before
