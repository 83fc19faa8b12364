import subprocess
import sys

from tests.support.server import ROOT


def test_spoiled_calls_of_every_op_are_run_or_refused():
    """In a process of its own, as one with threads cannot safely fork."""
    command = [sys.executable, "-m", "tests.fuzz.onnx_ops", "0", "3"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    *faults, summary = ended.stdout.splitlines() or [ended.stderr]
    assert (faults, ended.returncode) == ([], 0), ended.stderr
    assert int(summary.split()[0]) > 600
