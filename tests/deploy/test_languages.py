"""The examples in Go and Node.js, built from `proto/` and run against a server."""

import shutil

import pytest

from tests.deploy.programs import run
from tests.support.server import ROOT, Server

pytestmark = pytest.mark.deploy

KEY = {"TENSORPIER_KEY": "open-sesame"}


@pytest.fixture(scope="module")
def keyed():
    with Server("--example", env=KEY) as running:
        yield running


def copy_of(example, root, folder):
    """`folder` is two levels down, as the example's own is."""
    (root / "proto").symlink_to(ROOT / "proto")
    return shutil.copytree(ROOT / "examples" / example, root / folder)


def check(printed):
    colour, indices, refusal = printed.splitlines()
    assert (colour, indices) == ("orange", "[1 2]")
    assert refusal.startswith("[ODLA_INVALID_PARAM]")
    assert "topk" in refusal


def test_go(keyed, tmp_path):
    folder = copy_of("go", tmp_path, "src/tensorpier")
    env = KEY | {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:/usr/share/gocode"}  # Debian's gRPC and protobuf
    run("go", "generate", cwd=folder, env=env)
    check(run("go", "run", ".", keyed.address("grpc"), cwd=folder, env=env))


def test_node(keyed, tmp_path):
    folder = copy_of("node", tmp_path, "examples/node")
    run("npm", "ci", "--ignore-scripts", "--no-audit", cwd=folder)
    check(run("node", "main.mjs", keyed.address("grpc"), cwd=folder, env=KEY))
