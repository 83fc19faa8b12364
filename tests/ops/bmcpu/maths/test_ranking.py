import numpy as np

from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tests.ops.bmcpu.numeric.rankings import ranking, values
from tests.ops.calls import loaded


def test_by_score_agrees_with_a_stable_sort():
    loaded("topk")
    for seed in range(300):
        rng = np.random.default_rng(seed)
        scores = values(rng, rng.choice([0, 1, 9, 100, 5000]), np.float32)
        limit = [None, 0, 1, 7, 100, 2000, 2**31][seed % 7]
        np.testing.assert_array_equal(by_score(scores, limit), ranking(scores, 0, True)[:limit], strict=True)
