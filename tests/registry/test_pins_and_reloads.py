"""Pinned versions, and the models that SIGHUP adds, changes and removes, on real servers."""

import shutil
import signal
import subprocess

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tests.support.either_client import client_of
from tests.support.keyed_server import KeyedServer, key_of, refusal
from tests.support.onnx_models import save, scale, spin, unloadable
from tests.support.server import BIN, wait_until

ONE = {"x": np.float32([[1]])}
TENANTS = {"root": {"admin": True}, "ada": {}}


class Operated(KeyedServer):
    def __init__(self, folder, *flags, **settings):
        super().__init__(folder, TENANTS, *flags, **settings)
        self.config = folder / "config.toml"
        self.tenants = "[tenants" + self.config.read_text().partition("[tenants")[2]
        self.settings = self.config.read_text().removesuffix(self.tenants)

    def reload(self, settings=None):
        """Returns what the server logs of it."""
        before = len(self.log())
        if settings is not None:
            self.config.write_text(f"{settings}\n{self.tenants}")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded" in self.log()[before:])
        return self.log()[before:]

    def factors(self):
        """Of every model that is ready."""
        with self.tenant("ada", retries=0) as pier:
            names = {each["name"] for each in pier.models() if each["state"] == "READY"} - {"spin"}
            return {name: pier.infer(name, ONE)["y"].item() for name in names}

    def command(self, *words):
        command = [BIN / "tensorpier", *words, "--url", self.url("grpc"), "--key", key_of("root")]
        return subprocess.check_output(command, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("operated")


@pytest.fixture(scope="module")
def server(folder):
    with Operated(folder, "--frontends=2") as started:
        yield started


def versions(folder, *numbers):
    for number in numbers:
        save(scale(number), folder / f"ranker/{number}/model.onnx")


def test_a_pin_outlasts_loads_reloads_polls_and_restarts(tmp_path):
    versions(models := tmp_path / "models", 1, 2)
    (models / "ranker/config.pbtxt").write_text("version_policy { latest { num_versions: 1 } }")
    settings = {"models": models, "state_dir": tmp_path / "state"}
    with Operated(tmp_path, **settings) as server, server.tenant("root", "http") as pier:
        server.command("pin", "ranker", "1")
        assert server.factors() == {"ranker": 1}
        versions(models, 3)
        for change in (
            server.reload,
            lambda: pier.load("ranker"),
            lambda: (pier.unload("ranker"), pier.load("ranker")),
        ):
            change()
            assert server.factors() == {"ranker": 1}
        server.process.kill()
    with Operated(tmp_path, model_control_mode="poll", repository_poll_secs=0.05, **settings) as server:
        assert "pinned: ranker (version 1)" in server.log()
        versions(models, 4)
        save(scale(10), models / "ranker/1/model.onnx")
        wait_until(lambda: server.factors() != {"ranker": 1})
        assert server.factors() == {"ranker": 10}
        assert "1 (pinned)" in server.command("models")
        server.command("unpin", "ranker")
        assert server.factors() == {"ranker": 4}


@pytest.mark.parametrize(("door", "kind"), [("grpc", "async"), ("http", "sync")])
def test_a_pin_that_fails_changes_nothing(server, tmp_path, door, kind):
    versions(tmp_path, 2, 3)
    save(unloadable(), tmp_path / "ranker/1/model.onnx")
    save(scale(7), tmp_path / "flat.onnx")
    (tmp_path / "ranker/config.pbtxt").write_text("version_policy { specific { versions: [2, 3] } }")
    server.reload(f'models = "{tmp_path}"')
    with client_of(kind, server.url(door), key_of("root"), retries=0) as pier, server.tenant("ada", door) as ada:
        before = pier.models()
        assert "no version 9 to be pinned to, but only 1, 2, 3" in refusal(
            OdlaStatus.FILE_NOT_EXIST, pier.pin, "ranker", 9
        )
        assert "but only 1" in refusal(OdlaStatus.FILE_NOT_EXIST, pier.pin, "flat", 2)
        assert "version 1 failed to load" in refusal(OdlaStatus.INVALID_PARAM, pier.pin, "ranker", 1)
        assert "whole number" in refusal(OdlaStatus.INVALID_PARAM, pier.pin, "ranker", "v2")
        assert "unknown model" in refusal(OdlaStatus.FILE_NOT_EXIST, pier.pin, "nothing", 1)
        assert "may not pin" in refusal(OdlaStatus.FAILURE, ada.pin, "ranker", 2)
        assert "may not unpin" in refusal(OdlaStatus.FAILURE, ada.unpin, "ranker")
        pier.unpin("ranker")
        assert pier.models() == before
        pier.pin("ranker", 2)
        save(unloadable(), tmp_path / "ranker/3/model.onnx")
        assert "version 3 failed to load" in refusal(OdlaStatus.INVALID_PARAM, pier.unpin, "ranker")
        pier.load("ranker")
        assert server.factors() == {"ranker": 2, "flat": 7}
        versions(tmp_path, 3)
        pier.unpin("ranker")
        assert (pier.models(), server.factors()["ranker"]) == (before, 3)


def test_a_model_that_has_left_can_be_unpinned(server, tmp_path):
    versions(tmp_path, 1, 2)
    server.reload(f'models = "{tmp_path}"')
    with server.tenant("root") as pier:
        pier.pin("ranker", 1)
        server.reload("")
        pier.unpin("ranker")
        assert "unknown model" in refusal(OdlaStatus.FILE_NOT_EXIST, pier.unpin, "ranker")
    server.reload(f'models = "{tmp_path}"')
    assert server.factors() == {"ranker": 2}


def test_a_reload_adds_changes_and_removes_models(server, tmp_path):
    for path, factor in {"old/a": 1, "old/b": 2, "new/a": 3, "five": 5, "six": 6}.items():
        save(scale(factor), tmp_path / f"{path}.onnx")
    named = f'[model]\nsteady = "{tmp_path}/five.onnx"\nmoved = "{tmp_path}/%s.onnx"'
    server.reload(f'models = "{tmp_path}/old"\n{named % "five"}\ndropped = "{tmp_path}/six.onnx"')
    assert server.factors() == {"a": 1, "b": 2, "steady": 5, "moved": 5, "dropped": 6}
    logged = server.reload(f'models = "{tmp_path}/new"\n{named % "six"}')
    assert server.factors() == {"a": 3, "steady": 5, "moved": 6}
    assert ("'moved'" in logged, "'steady'" in logged, "restart" in logged) == (True, False, False)
    assert server.http("GET", "/v2/models/dropped/ready").code == 404

    save(scale(8), tmp_path / "new/c.onnx")
    save(scale(9), tmp_path / "six.onnx")
    (tmp_path / "new/a.onnx").unlink()
    server.reload()
    assert server.factors() == {"c": 8, "steady": 5, "moved": 9}
    server.reload("")
    assert server.http("POST", "/v2/repository/index").json() == []


def test_a_bad_config_or_a_bad_model_changes_nothing(server, tmp_path):
    save(scale(2), tmp_path / "models/kept.onnx")
    (tmp_path / "junk.onnx").write_bytes(b"junk")
    good = f'models = "{tmp_path}/models"'
    server.reload(good)
    for bad in ("models = [", f'models = "{tmp_path}/modles"', f'{good}\n[model.orphan]\nprecision = "fp16"'):
        assert "the old one stays" in server.reload(bad)
        assert server.factors() == {"kept": 2}
    for source in ("junk", "missing"):
        assert "failed to load" in server.reload(f'{good}\n[model]\nkept = "{tmp_path}/{source}.onnx"')
        assert server.factors() == {"kept": 2}
    server.reload(good)
    shutil.move(tmp_path / "models", tmp_path / "unmounted")
    server.reload()
    assert server.factors() == {"kept": 2}


def test_requests_in_flight_finish_on_the_model_that_took_them(server, tmp_path, threads):
    for name, factor in {"leaving": 2, "changing": 3, "next": 4}.items():
        save(scale(factor), tmp_path / f"{name}.onnx")
    save(spin(), tmp_path / "spin.onnx")
    table = f'short_lane = false\n[model]\nspin = "{tmp_path}/spin.onnx"\nchanging = "{tmp_path}/%s.onnx"\n'
    server.reload(table % "changing" + f'leaving = "{tmp_path}/leaving.onnx"')
    with server.tenant("ada", retries=0) as pier:
        with server.device_held():
            queued = [threads.submit(pier.infer, name, ONE) for name in ("leaving", "changing")]
            server.wait_for_queue(2)
            server.reload(table % "next")
            assert not any(each.done() for each in queued)
        assert [each.result()["y"].item() for each in queued] == [2, 3]
    assert server.factors() == {"changing": 4}


@pytest.mark.slow
def test_a_reload_keeps_to_explicit_mode_and_to_an_admins_choices(tmp_path):
    for name in ("asked", "unasked", "unloaded"):
        save(scale(2), tmp_path / f"models/{name}.onnx")
    settings = {"models": tmp_path / "models", "load_model": ["unloaded"], "model_control_mode": "explicit"}
    with Operated(tmp_path, **settings) as server, server.tenant("root") as pier:
        pier.load("asked")
        pier.unload("unloaded")
        server.reload(f'{server.settings}[model]\nunasked = "models/asked.onnx"')
        assert server.factors() == {"asked": 2, "unasked": 2}
        server.reload(server.settings)
        assert server.factors() == {"asked": 2}
