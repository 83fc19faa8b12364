"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import functools
import itertools
import re
import subprocess
from collections import Counter
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.support.server import ROOT


@functools.cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors_of(page):
    """As GitHub makes them: a heading that repeats gets a number."""
    tokens, seen = tokens_of(page), Counter()
    for opening, inline in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(child.content for child in inline.children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    children = (child for token in tokens_of(page) for child in token.children or ())
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in children)):
        if not (url := urlsplit(link)).scheme:
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors_of(target)):
                yield link


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `a.b` file\n[1](#the-ab-file) [2](page.md#gone) ![3](gone.png) [4](https://example.com) `[5](code)`"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.png"]


def test_every_relative_link_resolves():
    names = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True).splitlines()
    assert "docs/models.md" in names
    assert [f"{name}: {link}" for name in names for link in broken_links(ROOT / name)] == []
