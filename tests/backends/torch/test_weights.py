"""Where a program's weights are, from reading its file to its first run."""

import zipfile

import numpy as np
import pytest
import torch

from tensorpier_server.backends.torch.archive import placed, read_program
from tensorpier_server.backends.torch.interface import Interface
from tests.support.torch_models import TABLE, Function, Loaded, save


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    table = TABLE.clone()
    module = Function(lambda x, a, b, none: x + a[0] + b[:, 1] + none.sum(), a=table, b=table[2:].T, none=torch.ones(0))
    return save(tmp_path_factory.mktemp("weights") / "tied.pt2", module, torch.ones(2, 4))


def test_they_stay_on_the_host_until_they_are_placed(path):
    interface = Interface(read_program(path, "meta"))
    assert {node.meta["val"].device.type for node in interface.fixed} == {"meta"}
    assert {weight.device.type for weight in interface.fixed.values()} == {"cpu"}
    assert {weight.device.type for weight in placed(interface.fixed, "meta").values()} == {"meta"}


def test_tied_weights_are_copied_once(path):
    read = Interface(read_program(path, "cpu")).fixed
    a, b, _ = placed(read, "cpu").values()
    assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() != next(iter(read.values())).data_ptr()
    assert torch.equal(a, TABLE)
    assert torch.equal(b, TABLE[2:].T)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_another_tool_packed_gives_the_same_answer(path, tmp_path, compression):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "new.pt2", "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    (y,) = Loaded(tmp_path / "new.pt2")({"x": np.zeros((2, 4), np.float32)}).values()
    assert y[0].tolist() == (TABLE[0] + TABLE[3]).tolist()
