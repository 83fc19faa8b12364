import pytest

from tests.abuse.capped import CappedServer


@pytest.fixture(scope="package")
def shared_capped_server(tmp_path_factory):
    with CappedServer(tmp_path_factory.mktemp("capped")) as running:
        yield running


@pytest.fixture
def capped(shared_capped_server):
    """Another tenant is served throughout the test, and no worker restarts."""
    with shared_capped_server.serving_another():
        yield shared_capped_server
    assert shared_capped_server.status()["worker_restarts"] == 0


@pytest.fixture
def rude(capped, door):
    with capped.tenant("rude", door) as client:
        yield client
