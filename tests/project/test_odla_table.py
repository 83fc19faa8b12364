"""The manual's table of ODLA's and InfiniCore's ops names only ops that run."""

import re
from collections import Counter

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from tests.support.server import ROOT

ROWS = [
    (source, theirs.split(", "), ours)
    for source, theirs, ours in re.findall(
        r"^\| (ODLA|InfiniCore) \| (.+) \| (.+) \|$", (ROOT / "docs/odla.md").read_text(), re.MULTILINE
    )
]
NAMED = {op.replace("NAME", name) for _, names, ours in ROWS for op in re.findall("`(.+?)`", ours) for name in names}


def test_each_op_has_one_row():
    counts = Counter((source, name) for source, names, _ in ROWS for name in names)
    assert set(counts.values()) == {1}
    assert sum(source == "ODLA" for source, _ in counts) == 138


def test_every_op_that_it_names_is_served_and_onnx_runtime_can_run_those_of_onnx(server):
    with server.client("http") as pier:
        served = {op["name"]: op for op in pier.ops()}
    assert {"onnx.Abs", "swiglu"} <= NAMED <= served.keys()
    kernels = [each for each in get_all_opkernel_def() if each.provider == "CPUExecutionProvider" and not each.domain]

    def runs(name):
        (opset,) = (param["default"] for param in served[name]["params"] if param["name"] == "opset")
        schema = onnx.defs.get_schema(name.removeprefix("onnx."), opset)
        # A kernel without a last version serves only the schema that it was written for.
        ranges = [each.version_range for each in kernels if each.op_name == schema.name]
        has_kernel = any(
            first == schema.since_version or first < schema.since_version <= last < 2**31 - 1 for first, last in ranges
        )
        return has_kernel or schema.has_function or schema.has_context_dependent_function

    assert [name for name in sorted(NAMED) if name.startswith("onnx.") and not runs(name)] == []
