"""Convolution by torch in float64, and operands for it."""

import numpy as np
import torch
from torch.nn import functional

# Of the largest output.
TOLERANCE = 5e-5


def operands(x_shape, w_shape, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in (x_shape, w_shape, w_shape[0])]


def convolved(inputs, padding=0, stride=1, activation=None, algorithm=None):
    x, *rest = (torch.from_numpy(np.array(each, np.float64)) for each in inputs)
    top, right, bottom, left = np.resize(padding, 4).tolist()
    y = functional.conv2d(functional.pad(x, (left, right, top, bottom)), *rest, stride=stride)
    return (y.relu() if activation == "relu" else y).numpy()


def assert_convolves(y, inputs, **params):
    plain = convolved(inputs, **params | {"activation": None})
    scale = np.abs(plain[np.isfinite(plain)]).max(initial=1)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y.astype(float), convolved(inputs, **params), 0, TOLERANCE * scale, strict=True)
