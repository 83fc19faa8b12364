"""Each call is made on numpy and on a server. The values, shapes and types must agree, or both must refuse."""

import operator
import warnings
import zlib

import numpy as np
import pytest

from tensorpier import ResidentTensor
from tensorpier._xp.elementwise import RULES

INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
DTYPES = [np.dtype(code) for code in ["?", *INTEGERS, "f2", "f4", "f8"]]
FLOATS = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, 3, 8, 1000, 1e-8, -1e-8, 1e-30, 1e-200, 0.999999, 1.000001]
FLOATS += [-21, 88, 710, -740, 1e10, -1e30, 1e300, np.pi / 2, -3 * np.pi, 1e6 * np.pi, np.inf, -np.inf, np.nan]
WHOLES = [0, 1, -1, 2, -2, 3, -7, 8, 31, 32, 63, 64, 2**31, -(2**31) - 1, 2**32 - 1, 2**32 + 5, 2**53 + 1, -(2**62) - 3]
REFUSALS = (TypeError, ValueError, IndexError, OverflowError)


@pytest.fixture
def random(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def quiet_numpy():
    with warnings.catch_warnings(action="ignore"):
        yield


def corners(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        return np.array(FLOATS).astype(dtype)
    return np.append(np.array(WHOLES).astype(dtype), np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))


def pick(random, choices):
    return choices[random.integers(len(choices))]


def any_shape(random, least=0):
    return tuple(int(pick(random, [0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 19])) for _ in range(random.integers(least, 4)))


def any_array(random, shape=None, dtype=None):
    """Floats are small multiples of a power of two, so that their sums do not depend on the order."""
    shape = any_shape(random) if shape is None else shape
    dtype = pick(random, DTYPES) if dtype is None else np.dtype(dtype)
    if dtype.kind != "f":
        return np.asarray(random.choice(corners(dtype), shape))
    values = np.array(random.integers(-4, 5, shape) / 2, dtype)
    rare = random.random(shape) < pick(random, [0, 0, 0.1])
    return np.where(rare, random.choice([np.nan, np.inf, -np.inf], shape).astype(dtype), values)


def any_axes(random, rank):
    several = tuple(int(axis) - rank * int(random.integers(2)) for axis in random.permutation(rank))
    return pick(random, [None, int(random.integers(-rank - 1, rank + 1)), several[: random.integers(rank + 1)]])


def on(xp, value):
    if isinstance(value, list | tuple):
        return type(value)(on(xp, each) for each in value)
    return xp.asarray(value) if isinstance(value, np.ndarray) else value


class Comparison:
    """Collects calls, and fetches their results of each type together, which keeps the tests quick."""

    def __init__(self, xp):
        self.xp, self.cases = xp, {}

    def add(self, call, *arguments, **options):
        label = f"{call} of {arguments!r} {options}"

        def made(xp, arguments):
            return (getattr(xp, call) if isinstance(call, str) else call)(*arguments, **options)

        try:
            expected = made(np, arguments)
        except REFUSALS:
            with pytest.raises(REFUSALS):
                made(self.xp, on(self.xp, arguments))
                pytest.fail(f"numpy refuses {label}")
            return
        got = made(self.xp, on(self.xp, arguments))
        pairs = zip(got, expected, strict=True) if isinstance(expected, list | tuple) else [(got, expected)]
        for ours, theirs in pairs:
            assert isinstance(ours, ResidentTensor)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
            self.cases.setdefault(ours.dtype, []).append((label, ours, np.asarray(theirs)))

    def check(self, ulps=0, signed_zeros=False):
        assert self.cases
        for dtype, cases in self.cases.items():
            fetched = self.xp.concat([ours for _, ours, _ in cases], axis=None).numpy()
            pieces = np.split(fetched, np.cumsum([theirs.size for *_, theirs in cases])[:-1])
            for piece, (label, _, theirs) in zip(pieces, cases, strict=True):
                ours = piece.reshape(theirs.shape)
                if dtype.kind != "f":
                    np.testing.assert_array_equal(ours, theirs, label)
                    continue
                limits = np.finfo(dtype)
                np.testing.assert_allclose(ours, theirs, ulps * limits.eps, ulps and limits.tiny, err_msg=label)
                if signed_zeros:
                    zeros = (theirs == 0) & (ours == 0)
                    np.testing.assert_array_equal(np.signbit(ours[zeros]), np.signbit(theirs[zeros]), label)


@pytest.fixture
def compare(xp):
    return Comparison(xp)


EXACT = {"add", "subtract", "multiply", "divide", "remainder", "floor_divide", "nextafter", "copysign", "sqrt", "round"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RULES, "round"])
def test_elementwise_functions_on_the_corners_of_every_type(compare, name):
    for dtype in DTYPES:
        values = corners(dtype)
        if name == "reciprocal" and dtype.kind != "f":
            continue
        if name == "round" or RULES[name].ufunc.nin == 1:
            compare.add(name, values)
        else:
            compare.add(name, values[:, None], values[values >= 0] if name == "pow" and dtype.kind == "i" else values)
    compare.check(ulps=0 if name in EXACT else 10, signed_zeros=name not in ("maximum", "minimum", "nextafter"))


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_broadcast_and_promote(compare, random, name):
    for _ in range(12):
        shape = any_shape(random)
        other = tuple(pick(random, [size, size, size, 1, 2]) for size in shape)[random.integers(len(shape) + 1) :]
        pair = [any_array(random, shape), pick(random, [any_array(random, other)] * 6 + [True, 3, -2, 300, 2.5])]
        compare.add(getattr(operator, name), *pair[:: pick(random, [1, -1])])
    compare.check(ulps=4 * (name == "pow"))


def test_signed_and_unsigned_integers_of_64_bits_compare_exactly(compare):
    signed, unsigned = corners(np.dtype("i8")), corners(np.dtype("u8"))[:, None]
    for name in ("less", "equal", "greater_equal", "not_equal"):
        compare.add(name, signed, unsigned)
        compare.add(name, unsigned, signed)
        compare.add(name, unsigned, -1)
    compare.check()


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "any", "all", "mean", "var", "std", "count_nonzero"])
def test_reductions(compare, random, name):
    for dtype in DTYPES * 2:
        inexact = name in ("mean", "var", "std") or (name == "prod" and dtype.kind == "f")
        x = any_array(random, dtype="f4" if inexact and dtype == "f2" else dtype)
        x = np.asarray(x // 2 % 50) if inexact and dtype.kind in "iu" else x
        if x.ndim:
            compare.add(name, x, axis=any_axes(random, x.ndim), keepdims=bool(random.integers(2)))
    compare.add(name, np.array(3))
    compare.check(ulps=64 * (name in ("var", "std", "prod")))


@pytest.mark.parametrize("name", ["argmax", "argmin", "cumulative_sum", "cumulative_prod", "sort", "argsort", "diff"])
def test_functions_along_one_axis(compare, random, name):
    for dtype in DTYPES * 2:
        x = any_array(random, any_shape(random, least=1), dtype)
        options = {"axis": int(random.integers(-x.ndim, x.ndim + 1))}
        options |= {"include_initial": bool(random.integers(2))} if "cumulative" in name else {}
        options |= {"stable": True} if "sort" in name else {"n": int(random.integers(4))} if name == "diff" else {}
        compare.add(name, x, **options)
    compare.check()


def test_long_rows(compare, xp, random):
    for dtype in ("f4", "f8", "i8", "u8"):
        x = any_array(random, (3, 5003), dtype)
        x[1, 4000] = np.nan if x.dtype.kind == "f" else 1
        for name in ("sum", "max", "min", "argmax", "argmin"):
            compare.add(name, x, axis=1)
        compare.add("argsort", x, stable=True)
    compare.check()
    assert float(xp.sum(xp.full(2**23 + 9, 0.1, dtype=xp.float32))) == pytest.approx(0.1 * (2**23 + 9), rel=1e-5)


def test_a_descending_sort_is_stable(xp):
    assert xp.argsort(xp.asarray([1, 3, np.nan, 3, 1]), descending=True).numpy().tolist() == [2, 1, 3, 0, 4]


def test_products(compare, random):
    for dtype in DTYPES * 2:
        n, k, m = (int(pick(random, [0, 1, 2, 3, 3, 4])) for _ in range(3))
        left, right = pick(random, [(k,), (n, k), (2, 1, n, k), ()]), pick(random, [(k,), (k, m), (3, k, m), (5, m)])
        compare.add("matmul", any_array(random, left, dtype), any_array(random, right, dtype))
        compare.add("vecdot", any_array(random, (n, k), dtype), any_array(random, (k,), dtype))
        a, b = any_array(random, (n, k, m), dtype), any_array(random, (m, 2, n), dtype)
        compare.add("tensordot", a, b, axes=pick(random, [1, ((2, 0), (0, -1)), 2]))
    compare.check()


def test_casts_and_choices(compare, random):
    for source in DTYPES:
        for target in DTYPES:
            fits = source.kind != "f" or target.kind in "fb"
            compare.add("astype", corners(source) if fits else np.array([0, 0.9, 1.5, 100.7], source), target)
        values = corners(source)
        compare.add("where", random.random((3, 1)) < 0.5, values, any_array(random, (3, values.size)))
        compare.add("where", values, 1, values)
        compare.add("clip", values, 1, 300)
    compare.add("astype", np.array([1 + 2**-11 + 2**-30, 1 + 3 * 2**-11 - 2**-30]), np.dtype("f2"))
    compare.check(signed_zeros=True)


@pytest.mark.slow
def test_large_arrays_pass_through_the_optimizers_unchanged(xp, random):
    def script(xp, x, n):
        narrow = xp.astype(xp.astype(x, xp.float32), xp.float64)
        wrapped = xp.astype(xp.astype(n, xp.int8), xp.int64)
        truth = xp.astype(xp.astype(n, xp.bool), xp.int32)
        values, counts = xp.unique_counts(n % 1000)
        scaled = (x / 3) @ x[:4].T * 0.1
        found = xp.nonzero(x > 1)[0]
        return narrow, wrapped, truth, 1 / x * x, n // 7, xp.sum(n, axis=0), x[x > 0], found, values, counts, scaled

    x, n = random.standard_normal((2**18, 4)), random.integers(-(2**62), 2**62, (2**18, 4))
    *exact, scaled = zip(script(xp, xp.asarray(x), xp.asarray(n)), script(np, x, n), strict=True)
    for ours, theirs in exact:
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    np.testing.assert_allclose(scaled[0].numpy(), scaled[1], atol=1e-14)


def any_index(random, shape, arrays):
    index = []
    for size in (*shape, 2)[: random.integers(len(shape) + 1) + (random.random() < 0.05)]:
        start, stop = (pick(random, [None, None, *range(-6, 7)]) for _ in range(2))
        choices = [slice(start, stop, pick(random, [None, 1, 2, -1, -1, -2, -7])), slice(None)] * 2
        choices += [int(random.integers(-size, size + 1))]
        if arrays:
            choices += [random.random(size) < 0.5, pick(random, [True, False])]
            choices += [random.integers(-size, size, each) for each in [(2,), (3, 1), ()] if size]
        index.append(pick(random, choices))
    for extra in (None, None, ...):
        if random.random() < 0.3:
            index.insert(random.integers(len(index) + 1), extra)
    return tuple(index)


def assigned(x, index, value):
    x = x.__array_namespace__().asarray(x, copy=True)
    x[index] = value
    return x


@pytest.mark.parametrize("arrays", [False, True])
def test_indexing(compare, random, arrays):
    for _ in range(150):
        x = any_array(random)
        compare.add(operator.getitem, x, any_index(random, x.shape, arrays))
    compare.check()


@pytest.mark.parametrize("arrays", [False, True])
def test_assignment(compare, random, arrays):
    for _ in range(60):
        x = any_array(random)
        index = any_index(random, x.shape, arrays)
        try:
            shape = x[index].shape
        except IndexError:
            continue
        compare.add(assigned, x, index, pick(random, [1, any_array(random, shape[random.integers(2) :], x.dtype)]))
    compare.check()


def test_shapes_that_depend_on_values(compare, random):
    for dtype in DTYPES[::2]:
        x = any_array(random, any_shape(random, least=1), dtype)
        compare.add(lambda x: x.__array_namespace__().nonzero(x > 0), x)
        compare.add(lambda x: x[x > 0], x)
        compare.add(lambda x: assigned(x, x > 0, x[x > 0][::-1]), x)
        compare.add(lambda x: x.__array_namespace__().repeat(x, x.__array_namespace__().arange(len(x)), axis=0), x)
        compare.add("unique_all", x)
    for name in ("unique_counts", "unique_inverse"):
        compare.add(name, np.array([[2, np.nan, 1], [np.nan, 2, 2]]))
    compare.check()


def test_moving_elements(compare, random):
    for dtype in DTYPES:
        x = any_array(random, any_shape(random, least=1), dtype)
        axis, axes = int(random.integers(-x.ndim, x.ndim)), any_axes(random, x.ndim)
        indices = random.integers(-1, 1, x.shape)
        compare.add("reshape", x, pick(random, [(-1,), x.shape[::-1], (1, -1, 1), (0, 3), (7,)]))
        compare.add("permute_dims", x, tuple(random.permutation(x.ndim).tolist()))
        compare.add("moveaxis", x, axis, 0)
        compare.add("flip", x, axis=axes)
        compare.add("roll", x, int(random.integers(-7, 8)), axis=pick(random, [None, axis, (0, axis)]))
        compare.add("squeeze", x, axis=axis)
        compare.add("expand_dims", x, axis=axis)
        compare.add("matrix_transpose", x)
        compare.add("broadcast_to", x, (2, *x.shape[:-1], 3))
        compare.add("broadcast_arrays", x, np.ones((2, 1, 1, 1)))
        compare.add("tile", x, any_shape(random)[:2])
        compare.add("repeat", x, int(random.integers(3)), axis=pick(random, [None, axis]))
        compare.add("concat", [x, any_array(random, x.shape), x[:1]], axis=pick(random, [None, 0, axis]))
        compare.add("stack", [x, x], axis=axis)
        compare.add("unstack", x[:3], axis=0)
        compare.add(pick(random, ["tril", "triu"]), x[None], k=int(random.integers(-2, 3)))
        compare.add(
            "searchsorted", np.sort(x, None), any_array(random, (5,), dtype), side=pick(random, ["left", "right"])
        )
        if x.size:
            compare.add("take", x, np.array([0, -1, 0, 1]), axis=axis)
            compare.add("take_along_axis", x, indices, axis=axis)
    compare.check()


def test_creation(compare):
    for dtype in (None, np.dtype("f4"), np.dtype("i2")):
        for bounds in [(5,), (0,), (7, -3, -2), (1, 2, 0.125), (0.1, 1, 0.1), (3, 1)]:
            compare.add("arange", *bounds, dtype=dtype)
        for count, endpoint in [(0, True), (1, True), (7, True), (7, False), (-1, True)]:
            compare.add("linspace", -1, 9.3, count, endpoint=endpoint, dtype=dtype)
        for shape in [(), 3, (2, 0), (2, 3), -1]:
            compare.add("zeros", shape, dtype=dtype)
            compare.add("full", shape, 7, dtype=dtype)
        compare.add("eye", 3, 4, k=-1, dtype=dtype)
        compare.add("ones_like", np.zeros((2, 2), "u1"), dtype=dtype)
        compare.add("asarray", [[1, 2.5]], dtype=dtype)
    for indexing in ("xy", "ij"):
        compare.add("meshgrid", np.arange(2), np.arange(3.0), np.arange(4), indexing=indexing)
    compare.check(ulps=1)
