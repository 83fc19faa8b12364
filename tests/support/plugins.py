"""User ops for tests, as the files that an operator would write."""

_PASS_THROUGH = """
def reshape(shapes, params):
    return shapes

def dtype(dtypes, params):
    return dtypes
"""

SOURCES = {
    "clip": '''"""Clips every input.

    More words.
    """
from __future__ import annotations

import enum
from dataclasses import dataclass, field

import numpy as np

SUB_OP = 7

class Side(enum.IntEnum):
    both = 0
    upper = 1

@dataclass
class Params:
    limits: tuple[float, float] = field(metadata={"summary": "Lowest and highest."})
    negate: bool = False
    tag: np.int64 = 0
    side: Side = Side.both

    def __post_init__(self):
        if self.limits[0] > self.limits[1]:
            raise ValueError("the limits are in the wrong order")

def process(inputs, params):
    lowest = None if params.side is Side.upper else params.limits[0]
    return [np.clip(-x if params.negate else x, lowest, params.limits[1]) for x in inputs]
'''
    + _PASS_THROUGH,
    "naughty": """
import ctypes, os, sys, threading
from dataclasses import dataclass

KEPT = {}

@dataclass
class Params:
    sin: int = 0

def process(inputs, params):
    [x] = inputs
    match params.sin:
        case 1: return [x.astype("f8")]
        case 2: return [x.repeat(2)]
        case 3: return x
        case 4: return [x, x]
        case 5: os.abort()
        case 6: sys.exit("enough")
        case 7: return [KEPT.setdefault("first", x)]
        case 8: return [x[99]]
        case 9: threading.Thread(target=sys.exit).start()
        case 20: print("holding the GIL in", os.getpid(), "now"); ctypes.PyDLL(None).sleep(600)
    return [x]
"""
    + _PASS_THROUGH,
}
BROKEN_SOURCES = {
    "needs_more": ("import a_module_that_is_not_there", "'a_module_that_is_not_there' (needs_more.py, line 1)"),
    "typo": ("def process(:", "SyntaxError"),
    "quits": ("raise SystemExit('no licence')", "SystemExit: no licence"),
    "partial": ("def process(inputs, params): ...", "no function reshape or dtype"),
    "twin": (SOURCES["clip"], "op clip already has the sub-op number 7"),
    "odd_params": (SOURCES["naughty"].replace("sin: int", "sin: str"), "Params.sin must be a bool, int"),
}


def write(folder, sources):
    paths = [folder / f"{name}.py" for name in sources]
    for path, source in zip(paths, sources.values(), strict=True):
        path.write_text(source)
    return paths
