import pytest

from tests.support import onnx_models, plugins
from tests.support.keyed_server import KeyedServer
from tests.telemetry.names import MARKUP, MARKUP_MODEL


@pytest.fixture(scope="session")
def watched(tmp_path_factory):
    """Has keys, a JSON log, room for one of its two large models, and names that are markup."""
    folder = tmp_path_factory.mktemp("watched")
    for name, built in {
        MARKUP_MODEL: onnx_models.scale(2),
        "private": onnx_models.scale(3),
        "spin": onnx_models.spin(),
        "large_1": onnx_models.weighty(2, 1),
        "large_2": onnx_models.weighty(2, 2),
    }.items():
        onnx_models.save(built, folder / "models" / f"{name}.onnx")
    (folder / "models/broken.onnx").write_text("not a model")
    noisy = plugins.SOURCES["naughty"].replace(
        "case 1:",
        r"""case 10: os.write(2, b'native \xff "noise"\n{"level": 1}\n'); print("printed")
        case 11: import logging; logging.getLogger("noisy").warning("two\nlines")
        case 1:""",
    )
    tenants = {
        "operator": {"admin": True},
        "search": {"upload": True, "weight": 3},
        MARKUP: {"models": [MARKUP_MODEL], "memory": "1MiB"},
    }
    settings = {"models": "models", "device_memory": "3MiB", "max_run_seconds": 60, "log_format": "json"}
    user_op = plugins.write(folder, {"noisy": noisy})
    with KeyedServer(folder, tenants, **settings, access_log=True, user_op=user_op) as server:
        server.config = folder / "config.toml"
        yield server
