"""Libraries that are written for the array API, unmodified. scipy reads its switch on import, so they run apart."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorpier

DATA = np.random.default_rng(0).standard_normal((6, 4)) * 30
DATA[:, 2] = 5


def check(got, expected):
    assert isinstance(got, tensorpier.ResidentTensor) and got.dtype == expected.dtype
    assert_allclose(got.numpy(), expected, rtol=1e-5 if got.dtype == np.float32 else 1e-12, atol=1e-12)


def with_scipy(xp):
    from scipy.special import logsumexp, softmax

    for data in (DATA, DATA.astype(np.float32), np.array([[-np.inf, -np.inf], [1000, np.inf], [1000, 1000]])):
        for axis in (None, 1):
            check(logsumexp(xp.asarray(data), axis=axis), logsumexp(data, axis=axis))
    weights = np.array([1, -1, 0, 2.0])
    got = logsumexp(xp.asarray(DATA), axis=1, b=xp.asarray(weights), return_sign=True)
    for ours, theirs in zip(got, logsumexp(DATA, axis=1, b=weights, return_sign=True), strict=True):
        check(ours, theirs)
    check(softmax(xp.asarray(DATA), axis=1), softmax(DATA, axis=1))


def with_scikit_learn(xp):
    import sklearn
    from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, Normalizer, StandardScaler

    sklearn.set_config(array_api_dispatch=True)
    for scaler in (StandardScaler, MinMaxScaler, MaxAbsScaler, Normalizer):
        x = xp.asarray(DATA)
        check(scaler().fit_transform(x), scaler().fit_transform(DATA))
        check(x, DATA)


def with_einops(xp):
    import einops
    import einops.array_api

    for module in (einops.array_api, einops):
        for name, pattern, options in [
            ("rearrange", "(a b) c -> b (c a)", {"a": 2}),
            ("reduce", "(a b) c -> c a", {"a": 2, "reduction": "mean"}),
            ("repeat", "a b -> b (n a)", {"n": 2}),
        ]:
            check(
                getattr(module, name)(xp.asarray(DATA), pattern, **options),
                getattr(einops, name)(DATA, pattern, **options),
            )
        packed, shapes = module.pack([xp.asarray(DATA), xp.asarray(DATA[:, 0])], "a *")
        check(module.unpack(packed, shapes, "a *")[1], DATA[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("library", [with_scipy, with_scikit_learn, with_einops])
def test_a_library(server, library):
    command = [sys.executable, __file__, server.url("grpc"), library.__name__]
    subprocess.run(command, env={**os.environ, "SCIPY_ARRAY_API": "1"}, check=True)


if __name__ == "__main__":
    with tensorpier.Client(sys.argv[1]) as client:
        globals()[sys.argv[2]](client.xp)
