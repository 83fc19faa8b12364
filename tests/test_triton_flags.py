"""Triton's command lines."""

import subprocess

import pytest

from tensorpier_server.cli import parse_command_line
from tensorpier_server.settings import SettingsError, load_settings
from tests.support.server import COMMAND


def read(line):
    _, flags, notes = parse_command_line(line.split())
    return load_settings(flags), notes


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tritonserver --grpc-port=9000 --http-port 8080 --allow-grpc=true --allow-http 1", {"grpc_port": 9000}),
        ("--model-control-mode=EXPLICIT --load-model=a --load-model b", {"load_model": ["a", "b"]}),
        ("--model-control-mode poll --repository-poll-secs 3", {"repository_poll_secs": 3}),
        ("--exit-on-error True --strict-readiness=0", {"exit_on_error": True, "strict_readiness": False}),
        ("--strict-readiness serve", {"strict_readiness": True}),
        ("--exit-timeout-secs 7 --http-max-input-size=4096", {"drain_seconds": 7, "max_request": 4096}),
        ("--http-address=127.0.0.2 --grpc-address 127.0.0.2", {"host": "127.0.0.2"}),
        ("--log-info=false --log-format json", {"log_level": "warning", "log_format": "json"}),
    ],
)
def test_flags_that_take_effect(line, expected):
    settings, notes = read(line)
    assert ({name: getattr(settings, name) for name in expected}, notes) == (expected, [])


def test_ignored_flags_are_named_in_one_line_without_their_values():
    flags = ["--metrics-port=8002", "--log-verbose 1", "--cache-config redis,password=hunter2", "--log-error=0"]
    flags += ["--disable-auto-complete-config", "--log-format=ISO8601", "--grpc-server-key=hunter2"]
    (note,) = read(" ".join(flags))[1]
    assert [flag for flag in flags if flag.replace("=", " ").split()[0] not in note] == []
    assert "hunter2" not in note


def test_ssl_flags_put_the_ports_on_tls(tmp_path):
    for name in ("cert", "key", "ca"):
        (tmp_path / name).touch()
    files = f"--grpc-server-cert={tmp_path}/cert --grpc-server-key={tmp_path}/key --grpc-root-cert={tmp_path}/ca"
    plain, mutual = (read(f"{flag} {files}")[0] for flag in ("--grpc-use-ssl=1", "--grpc-use-ssl-mutual=true"))
    assert (plain.tls_key, plain.tls_client_ca, mutual.tls_client_ca) == (tmp_path / "key", None, tmp_path / "ca")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--http-restricted-api=model-repository:admin-key=hunter2", "give tenants keys"),
        ("--grpc-restricted-protocol inference:key=hunter2", "give tenants keys"),
        ("--allow-http=false", "publish only the other port"),
        ("--allow-grpc=hunter2", "takes true, false"),
        ("--http-address=127.0.0.1 --grpc-address=0.0.0.0", "one address"),
        ("--host 0.0.0.0 --grpc-address=127.0.0.1", "one address"),
        ("--grpc-use-ssl=true", "needs --grpc-server-cert"),
        ("--metrics-port --example", "needs a value"),
    ],
)
def test_flags_that_are_refused(line, advice, capsys):
    with pytest.raises(SystemExit):
        read(line)
    said = capsys.readouterr().err
    assert (advice in said, "hunter2" in said) == (True, False)


@pytest.mark.parametrize(
    ("line", "fault"), [("--http-address=0.0.0.0", "--allow-anonymous"), ("--load-model=a", "explicit")]
)
def test_translated_flags_are_checked_like_ours(line, fault):
    with pytest.raises(SettingsError, match=fault):
        read(line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--exit-on-error=true"], "broken would not load"),
        (["--model-control-mode=explicit", "--load-model=absent"], "there is no model 'absent'"),
    ],
)
def test_a_start_that_is_stopped(tmp_path, flags, fault):
    (tmp_path / "broken.onnx").write_text("not a model")
    command = [*COMMAND, f"--model-store={tmp_path}", "--http-port=0", "--grpc-port=0", "--metrics-port=1", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, fault in ended.stderr, "ignored: --metrics-port" in ended.stderr) == (1, True, True)
