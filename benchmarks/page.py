"""Writes what a benchmark prints into its place in results.md, with the machine that it ran on."""

import contextlib
import io
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from tensorpier_server.devices.cpu import cpu_info

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = Path(__file__).with_name("results.md")
_LONG_TABLE = re.compile(r"(?:^\|.*\n){24,}", re.MULTILINE)


class _Tee(io.StringIO):
    def write(self, text):
        print(end=text, file=sys.__stdout__, flush=True)
        return super().write(text)


@contextlib.contextmanager
def recording(section, method, page=RESULTS):
    """The page is left alone if the benchmark fails."""
    opening, closing = f"<!-- measured: {section} -->\n", "<!-- end -->\n"
    if opening not in page.read_text():
        raise LookupError(f"{page} has no line {opening}")
    with contextlib.redirect_stdout(_Tee()) as printed:
        yield
        print(f"\n*{_machine()}; {method}.*")
    folded = _LONG_TABLE.sub("<details><summary>Each case</summary>\n\n\\g<0>\n</details>\n", printed.getvalue())
    before, _, rest = page.read_text().partition(opening)
    page.write_text(f"{before}{opening}{folded}\n{closing}{rest.partition(closing)[2]}")


def _machine():
    cpu, cores = cpu_info(), len(os.sched_getaffinity(0))
    software = f"Python {platform.python_version()}, onnxruntime {version('onnxruntime')}"
    return f"{cores} cores of {cpu.model}, {32 * cpu.simd_width}-bit SIMD; {software}"
