"""Uploads that have a lease, which remote modules are."""

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tensorpier.protocol.leased_uploads import new_leased_name
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.onnx_models import save, scale
from tests.support.server import wait_until

pytestmark = pytest.mark.slow
ONE = {"x": np.float32([[1]])}
TENANTS = {"alice": {"upload": True}, "bob": {}}


def test_a_leased_upload_lasts_while_it_is_used_or_renewed_and_never_through_a_restart(tmp_path):
    save(scale(2), path := tmp_path / "model.onnx")
    state, renewed, used, left = tmp_path / "state", *(new_leased_name() for _ in range(3))

    with KeyedServer(tmp_path, TENANTS, state_dir=state, lease_seconds=1) as server, server.tenant("alice") as pier:

        def renew(names, **options):
            return server.http("POST", "/v1/tensors/renew", {"ids": names}, **options).json()["gone"]

        pier.upload(path, name="kept")
        for name, keep in ((renewed, lambda: renew([renewed])), (used, lambda: pier.infer(used, ONE))):
            pier.upload(path, name=name)
            unfinished = {"name": left, "files": [{"path": "model.onnx", "size": 1}]}
            server.http("POST", "/v1/uploads", unfinished)  # its lease is the clock
            wait_until(lambda: keep() is not None and len(list(state.glob("uploads/*"))) == 2)  # noqa: B023
            assert renew([name], key="the-secret-key-of-bob") == [name]
            assert renew([name, "kept"]) == ["kept"]
            wait_until(lambda: usage(pier)["uploads"] == ["kept"])
        assert "its lease ran out" in refusal(OdlaStatus.FILE_NOT_EXIST, pier.infer, used, ONE)
        assert "leased-" not in server.http("GET", "/metrics").body.decode()
        pier.unload(used)
        pier.upload(path, name=left)

    with KeyedServer(tmp_path, TENANTS, state_dir=state) as server, server.tenant("alice") as pier:
        assert usage(pier)["uploads"] == ["kept"]
        assert len(list(state.glob("uploads/*"))) == 1
