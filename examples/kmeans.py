"""k-means on 100,000 resident points, with one round trip for each iteration. Start the server with `make serve`.

python examples/kmeans.py [URL]
"""

import sys

import numpy as np

import tensorpier

POINTS, WIDTH, CLUSTERS = 100_000, 16, 8


def make_points():
    random = np.random.default_rng(0)
    centres = 2 * random.standard_normal((CLUSTERS, WIDTH), np.float32)
    return centres[random.integers(CLUSTERS, size=POINTS)] + random.standard_normal((POINTS, WIDTH), np.float32)


def kmeans(points, centres):
    """Yields the centres after each iteration, and how far they moved. It takes numpy's arrays as well."""
    xp = points.__array_namespace__()
    while True:
        # A point's own square is the same for every centre, so it does not change which is nearest.
        nearest = xp.argmin(xp.sum(centres * centres, axis=1) - points @ (2 * centres.T), axis=1)
        members = xp.astype(xp.arange(len(centres))[:, None] == nearest, points.dtype)
        counts = xp.sum(members, axis=1, keepdims=True)
        moved = xp.where(counts > 0, members @ points / counts, centres)
        shift = float(xp.max(xp.abs(moved - centres)))  # the round trip
        centres = moved
        yield centres, shift


if __name__ == "__main__":
    with tensorpier.Client(*sys.argv[1:]) as pier:
        data = make_points()
        steps = kmeans(pier.xp.asarray(data), pier.xp.asarray(data[:CLUSTERS]))
        for iteration, (centres, shift) in enumerate(steps, 1):
            print(f"iteration {iteration}: the centres moved by {shift:.4f}")
            if shift < 1e-2 or iteration == 50:
                print(centres[:, :4])
                break
