import os
import socket
import subprocess

import pytest

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.settings import Settings, SettingsError, load_settings, replaced_collections
from tests.support import onnx_models
from tests.support.server import BIN, FREE_PORTS, ROOT, Server


@pytest.fixture
def config(tmp_path):
    def load(text, **flags):
        (tmp_path / "server.toml").write_text(text)
        return load_settings({"config": str(tmp_path / "server.toml"), **flags})

    return load


def sources(settings):
    return {name: table.source for name, table in settings.model.items()}


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    monkeypatch.setenv("TENSORPIER_HTTP_PORT", "2")
    monkeypatch.setenv("TENSORPIER_GRPC_PORT", "20")
    settings = config("http_port = 1\ngrpc_port = 10\nmax_queue = 7", http_port="3")
    assert (settings.http_port, settings.grpc_port, settings.max_queue) == (3, 20, 7)


def test_models_from_each_place_add_up(config):
    settings = config('model = ["a=/1", "b=/2"]', model=["b=/3", "c=/4"])
    assert sources(settings) == {"a": "/1", "b": "/3", "c": "/4"}


def test_a_model_may_have_a_settings_name(config, tmp_path):
    settings = config('[model]\ndevice = "a.onnx"\nexample = "."\n[model.key]\nsource = "b"')
    assert sources(settings) == {"device": f"{tmp_path}/a.onnx", "example": str(tmp_path), "key": f"{tmp_path}/b"}


def test_nothing_on_a_command_line_is_dropped_in_silence(tmp_path):
    for folder, names in (("one", "ac"), ("two", "bc")):
        for name in names:
            onnx_models.save(onnx_models.scale(2), tmp_path / folder / f"{name}.onnx")
    folders = [f"--model-repository={tmp_path / name}" for name in ("one", "two", "one")]
    with Server(*folders, "--max-queue=1", "--max-queue=2", env={"TENSORPIER_MAX_QUEUES": "3"}) as server:
        assert "models  a, b\n" in server.log()
        assert f"both {tmp_path}/one/c.onnx and {tmp_path}/two/c.onnx claim" in server.log()
        assert "--max-queue is given twice" in server.log()
        assert "did you mean TENSORPIER_MAX_QUEUE?" in server.log()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--config=a --config=b", "twice"),
        ("--kye=31337", "--kye"),
        ("--kye 31337", "--kye"),
        ("--key a 31337", "serve"),
    ],
)
def test_a_wrong_command_line_is_refused_without_its_values(flags, phrase):
    done = subprocess.run([BIN / "tensorpier-server", *flags.split()], capture_output=True, text=True, timeout=60)
    assert (done.returncode, phrase in done.stderr.splitlines()[-1], "31337" in done.stderr) == (2, True, False)


def test_the_file_and_the_models_may_come_from_variables(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text("max_queue = 7")
    monkeypatch.setenv("TENSORPIER_CONFIG", str(tmp_path / "c.toml"))
    monkeypatch.setenv("TENSORPIER_MODEL", "a=a.onnx, b=hf://o/r/b.onnx")
    settings = load_settings({})
    assert (settings.max_queue, sources(settings)) == (7, {"a": "a.onnx", "b": "hf://o/r/b.onnx"})


@pytest.mark.parametrize(
    "models", ['model = ["A=a.onnx", "b=hf://o/r/b"]', '[model]\r\nA = "a.onnx"\r\nb = "hf://o/r/b"']
)
def test_a_file_as_people_write_it(config, tmp_path, models):
    (tmp_path / "zoo").mkdir()
    settings = config(f'\ufeffMax-Request = "1.5 mib"\r\nmodels = "zoo"\r\n{models}')
    assert (settings.max_request, settings.models) == (1_572_864, [tmp_path / "zoo"])
    assert sources(settings) == {"A": str(tmp_path / "a.onnx"), "b": "hf://o/r/b"}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("max_requests = 1", "unknown setting 'max_requests'; did you mean max_request"),
        ("zzz = 1", "unknown setting 'zzz'; the settings are models, "),
        ('max_request = "lots"', "max_request: .*'lots'"),
        ("max_queue = 0", "max_queue: .*greater than 0"),
        ("max_queue = 1\nMAX_QUEUE = 2", "twice"),
        ('model = ["a"]', "NAME=SOURCE"),
        ('model = ["a/b=c"]', "without '/'"),
        ('model = ["a="]', "model.a.source: "),
        ('[model.a]\nprecision = "31337"', "model.a.precision: .*'fp16' or 'bf16'"),
        ('[model.a]\ncompile = "31337"', "model.a.compile: .*boolean"),
        ("[model.a]\nmax_batch_size = -31337", "model.a.max_batch_size: "),
        ("[model.a]\nmax_batch_size = true", "model.a.max_batch_size: .*number"),
        ("[model.a]\nsource = 31337", "model.a.source: .*string"),
        ("[model.a]\ncompile = true\nCompile = false", "twice"),
        ('[model.a]\nkey = "31337"', "model.a.key: unknown setting; a model has precision"),
        ('[model]\nkey = "31337"', r"key is inside \[model\]"),
        ("[model]\nhttp_port = 31337", "http_port is inside .*above the first table"),
        ('[model]\nKey-File = "31337"', "Key-File is inside"),
        ('[model]\napi_key = "31337"', "api_key is inside"),
        ('[model]\nadminKey = "31337"', "adminKey is inside"),
        ('[model]\nuser_op = "ops/x.py"', "user_op is inside"),
        ('[model]\nmodel-repository = "."', "model-repository is inside"),
        ('[model]\nhost = "31337"', "host is inside"),
        ('[model]\nstate_dir = "."', "state_dir is inside"),
        ('[model]\nprecision = "31337"', "precision is inside"),
        ('[[model]]\nkey = "31337"', r"model.*\[model.NAME\]"),
        ('models = "absent/models"', "models: .*absent"),
        ("\nhttp_port = ", "line 2|end of document"),
        ("http_port = 8001", "both 8001"),
        ('host = "0.0.0.0"', "--allow-anonymous"),
        ("[tenants.a]\nweight = 2", "tenants.a.key is missing"),
        ('[tenants.a]\nkey = " "', "tenants.a.key: .*not empty"),
        ("[tenants.a]\nkey = 31337", "tenants.a.key: .*string"),
        ('[tenants.a]\nkey = "31337\\n31337"', "tenants.a.key: .*one line"),
        ('[tenants.a]\nkey = "31337"\nkey_env = "B"', "tenants.a: give only one"),
        ('[tenants.a]\nkey_env = "31337"', "tenants.a: .*not set"),
        ('[tenants.a]\ntoken = "31337"', "tenants.a.token: unknown"),
        ('[tenants]\na = "31337"', "tenants.a: .*must be a table"),
        ('[[tenants]]\nkey = "31337"', "tenants: "),
        ('[tenants.a]\nkey = "k"\nweight = nan', "tenants.a.weight"),
        ('[tenants.a]\nkey = "k"\nmemory = "much"', "tenants.a.memory: .*'much'"),
        ('[tenants.a]\nkey = "${A_KEY}"', "tenants.a.key: .*key_env"),
        ('device_memory = "80%"', "device_memory: '80%' is not"),
        ('device_memory = "1,024MiB"', "device_memory: '1,024MiB' is not"),
        ('[tenants.a]\nkey = "k"\nmemory = false', "tenants.a.memory: 'False' is not"),
        ('models = "~nobody-here/models"', "path in the settings"),
        (f'tls_key = "{"31337" * 99}"', "too long|does not point to a file"),
        ('key = "k"\n[tenants.admin]\nkey = "l"', "tenants.admin"),
        ('key = "k"\n[tenants.anonymous]', "needs allow_anonymous"),
        ("[tenants.anonymous]\nadmin = true", "neither key nor admin"),
        ('tls_cert = "server.toml"', "both tls_cert and tls_key"),
        ('tls_cert = "absent.pem"', "tls_cert: .*absent.pem"),
    ],
)
def test_a_wrong_file_names_the_fault(config, text, phrase):
    with pytest.raises(SettingsError, match=phrase) as caught:
        config(text)
    assert "31337" not in str(caught.value)


def test_tenants_as_people_write_them(config, tmp_path, monkeypatch):
    (tmp_path / "a.key").write_text("\ufeffone\r\n")
    (tenant,) = (
        config('[Tenants."Team A"]\r\nKey-File = "a.key"\r\nMEMORY = "2 Gi"\r\nmodels = "x"').all_tenants().items()
    )
    assert (tenant[0], tenant[1].key.get_secret_value(), tenant[1].memory) == ("Team A", "one", 2**31)
    monkeypatch.setenv("TENSORPIER_TENANTS", '{"b": {"key": "two"}}')
    monkeypatch.setenv("TENSORPIER_KEY_FILE", str(tmp_path / "a.key"))
    settings = load_settings({})
    assert {name: tenant.admin for name, tenant in settings.all_tenants().items()} == {"b": False, "admin": True}
    assert "two" not in repr(settings)
    monkeypatch.delenv("TENSORPIER_KEY_FILE")
    monkeypatch.setenv("TENSORPIER_KEY", "two")  # as for the client command
    assert {name: tenant.admin for name, tenant in load_settings({}).all_tenants().items()} == {"b": False}


def refusal_at_start(*flags):
    env = {**os.environ, **FREE_PORTS}
    done = subprocess.run([BIN / "tensorpier-server", *flags], env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_a_port_in_use_stops_the_start(door):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} ({door}_port)" in refusal_at_start(f"--{door}-port={port}")


def test_an_unsupported_device_stops_the_start():
    assert "device 'tpu:0' is not supported" in refusal_at_start("--device=tpu:0")


@pytest.mark.slow
def test_a_named_model_that_is_required_stops_the_start_but_a_folders_does_not(tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    flags = ["--require-named-models", f"--models={tmp_path}", "--example"]
    named = [f"--model=corrupt={tmp_path}/broken.onnx", f"--model=absent={tmp_path}/absent.onnx"]
    assert ": corrupt, absent would not load" in refusal_at_start(*flags, *named)
    with Server(*flags) as server:
        assert server.http("GET", "/v2/models/colours/ready").code == 200


@pytest.mark.slow
def test_anonymous_callers_beyond_loopback_may_infer_but_not_unload(door):
    # This spelling binds to loopback, yet does not count as a loopback name.
    with Server("--example", "--host=127.1", "--allow-anonymous") as server, server.client(door) as pier:
        assert pier.infer("colours", {"rgb": [[0, 0, 0]]})["name"] == [b"black"]
        with pytest.raises(OdlaError, match="loopback") as caught:
            pier.unload("colours")
        assert caught.value.status is OdlaStatus.FAILURE


def test_a_flag_that_replaces_the_files_list_is_noticed(tmp_path):
    (tmp_path / "server.toml").write_text('models = "."\n[tenants.a]\nkey = "x"')
    flags = {"config": str(tmp_path / "server.toml")}
    assert replaced_collections(flags) == []
    assert replaced_collections(flags | {"models": ["."], "tenants": "{}"}) == ["models", "tenants"]


def test_every_setting_is_documented():
    page = (ROOT / "docs/server.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in page] == []


def test_help_names_every_setting():
    shown = subprocess.run([BIN / "tensorpier-server", "--help"], capture_output=True, text=True, check=True).stdout
    assert [name for name in Settings.model_fields if f"--{name.replace('_', '-')}" not in shown] == []
