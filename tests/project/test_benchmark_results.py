"""The benchmarks' way of writing their page."""

import pytest

from benchmarks import page

PAGE = "Before\n<!-- measured: a -->\nold a\n<!-- end -->\nBetween\n<!-- measured: b -->\nold b\n<!-- end -->\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    return tmp_path / "page.md"


def test_a_section_replaces_only_its_own_figures_and_names_the_machine(path):
    with page.recording("a", "by this method", path):
        print("| new \\1 |\n" * 30)
    before, written, after = (
        path.read_text().replace("<!-- end -->", "<!-- measured: a -->", 1).split("<!-- measured: a -->")
    )
    assert (before, after) == ("Before\n", PAGE[PAGE.index("\nBetween") :])
    assert "old a" not in written
    assert written.count("| new \\1 |") == 30
    assert all(part in written for part in ("<details>", " cores of ", "by this method"))


def test_a_section_that_fails_leaves_the_page_alone(path):
    with pytest.raises(RuntimeError), page.recording("b", "", path):
        print("half a table")
        raise RuntimeError
    assert path.read_text() == PAGE
