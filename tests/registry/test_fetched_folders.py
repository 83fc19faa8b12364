"""A named source as KServe gives it: one folder, which holds whatever it fetched."""

import asyncio
import threading

import pytest

from tensorpier import OdlaError
from tensorpier_server.registry.repository import Repository
from tensorpier_server.registry.sources import Sources
from tensorpier_server.spec.model_settings import ModelTable
from tensorpier_server.store.database import Database
from tests.support.server import wait_until


def locate(folder, files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return Sources([], {"ranker": ModelTable(source=str(folder))}).locate("ranker", refresh=False).files


@pytest.mark.parametrize(
    "files",
    [
        ["model.onnx", "ranker.onnx"],
        ["1/model.onnx", "ranker/1/model.onnx"],
        ["ranker/1/model.onnx", "other/1/model.onnx"],
        ["ranker.onnx", "other.onnx"],
        ["exported.onnx", "exported.onnx_data", "README.md"],
        ["other/1/model.onnx"],
        ["other/1/model.onnx", "lost+found/1", "..data/other/1/model.onnx", "__MACOSX/1", ".cache/1", "docs/a.md"],
        ["exported.onnx", "lost+found/1", ".ipynb_checkpoints/model.onnx", "._exported.onnx", "small.ort"],
    ],
)
def test_the_model_is_found(tmp_path, files):
    assert locate(tmp_path, files) == {"1": tmp_path / files[0]}


def test_a_skipped_version_folder_is_named(tmp_path, caplog):
    assert list(locate(tmp_path, ["1/model.onnx", "02/model.onnx", "v3/model.onnx", "warmup/data"])) == ["1"]
    assert [record.args[1] for record in caplog.records] == ["02", "v3"]


def test_among_models_of_other_names_none_is_guessed(tmp_path):
    with pytest.raises(OdlaError, match="holds no VERSION"):
        locate(tmp_path, ["one.onnx", "other.onnx"])


def test_a_slow_folder_is_listed_off_the_loop_and_once_for_all_who_waited(tmp_path):
    listings, may_list = [], threading.Event()

    class SlowFolder(Sources):
        def names(self):
            listings.append(super().names())
            assert may_list.wait(10)
            return listings[-1]

    async def discover():
        repository = Repository(SlowFolder([tmp_path], {}), None, lambda *_: None, None, Database(None))
        first = asyncio.create_task(repository.discover())
        await asyncio.to_thread(wait_until, lambda: len(listings) == 1)
        (tmp_path / "late.onnx").touch()
        rest = asyncio.gather(*(repository.discover() for _ in range(20)))
        await asyncio.sleep(0)
        may_list.set()
        await asyncio.gather(first, rest)
        return list(repository.entries)

    assert (asyncio.run(discover()), len(listings)) == (["late"], 2)
