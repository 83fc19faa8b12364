from tensorpier_server.ops import reference
from tests.support.server import ROOT


def test_the_reference_page_is_current():
    assert (ROOT / "docs/op-reference.md").read_text() == reference.page() + "\n", "run: make reference"
