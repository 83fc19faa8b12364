"""The benchmarks' load generator, against a real server."""

import numpy as np
import pytest

from benchmarks.load import Load, Sample
from tests.support import onnx_models
from tests.support.server import Server


@pytest.mark.slow
def test_it_reports_a_rate_only_for_right_responses(tmp_path):
    onnx_models.save(onnx_models.scale(2), tmp_path / "double.onnx")
    inputs = [np.full((1, 4), value, np.float32) for value in (1, 2, 3)]
    right = [Sample({"x": x}, 2 * x) for x in inputs]
    with Server("--models", tmp_path) as server, Load(processes=2) as load:
        address = server.address("http")
        with pytest.raises(RuntimeError, match=r"sample 2 is off by 0.048"):
            load.run(address, "double", [*right[:2], Sample({"x": inputs[2]}, 2.1 * inputs[2])], 3, 0, 0.01)
        with pytest.raises(RuntimeError, match=r"nearest 1's"):
            load.run(address, "double", [Sample({"x": inputs[1]}, 2 * inputs[0]), right[1]], 1, 0, 10)
        with pytest.raises(RuntimeError, match=r"404"):
            load.run(address, "absent", right, 1, 0, 0.01)
        before = server.statistics("double")["inference_count"]
        assert min(load.run(address, "double", right, 5, 0, 0.01)) > 0
        assert server.statistics("double")["inference_count"] == before + 5
