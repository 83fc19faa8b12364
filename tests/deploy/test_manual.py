"""The one call that docs/deployment.md shows in three ways, run as it is written."""

import re

import pytest

from tests.deploy.programs import run
from tests.support.server import BIN, ROOT, Server

pytestmark = pytest.mark.deploy

SECTION = (ROOT / "docs/deployment.md").read_text().split("## Calling it\n")[1].split("\n## ")[0]
BLOCKS = re.findall(r"```(?:sh|python)\n(.*?)```", SECTION, re.DOTALL)
KEY = {"TENSORPIER_KEY": "open-sesame"}


@pytest.fixture(scope="module")
def keyed():
    with Server("--example", env=KEY) as running:
        yield running


@pytest.mark.parametrize(
    ("start", "interpreter", "answer"),
    [("import", BIN / "python", "[b'orange']"), ("curl", "sh", '["orange"]'), ("grpcurl", "sh", "BgAAAG9yYW5nZQ==")],
)
def test_the_call_works(keyed, start, interpreter, answer):
    (block,) = [each for each in BLOCKS if each.startswith(start)]
    block = block.replace("localhost:8000", keyed.address("http")).replace("localhost:8001", keyed.address("grpc"))
    assert answer in run(interpreter, "-c", block, env=KEY)
    assert answer in SECTION
