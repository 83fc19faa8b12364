import pytest


@pytest.fixture(scope="module")
def client(server):
    with server.client("grpc") as client:
        yield client


@pytest.fixture
def xp(client):
    return client.xp
