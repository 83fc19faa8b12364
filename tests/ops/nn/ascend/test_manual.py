import doctest

from tests.support.server import ROOT


def test_the_manuals_examples_print_what_it_says(on_device):
    text = (ROOT / "docs/ascend.md").read_text().replace("\n```", "\n\n")
    examples = doctest.DocTestParser().get_doctest(text, {"pier": on_device}, "ascend.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert (failed, attempted > 10) == (0, True)
