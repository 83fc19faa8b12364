"""Resident tensors as arrays: operators, writes, views, errors, and their other uses."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorpier
from tensorpier import InvalidRequestError, NotFoundError

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
STANDARD = """abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2 atanh
bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor bool broadcast_arrays
broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide e
empty empty_like equal exp expand_dims expm1 eye finfo flip float32 float64 floor floor_divide from_dlpack full
full_like greater greater_equal hypot iinfo imag inf int16 int32 int64 int8 isdtype isfinite isinf isnan less less_equal
linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul matrix_transpose max
maximum mean meshgrid min minimum moveaxis multiply nan negative newaxis nextafter nonzero not_equal ones ones_like
permute_dims pi positive pow prod real reciprocal remainder repeat reshape result_type roll round searchsorted sign
signbit sin sinh sort sqrt square squeeze stack std subtract sum take take_along_axis tan tanh tensordot tile tril triu
trunc uint16 uint32 uint64 uint8 unique_all unique_counts unique_inverse unique_values unstack var vecdot where zeros
zeros_like"""


def test_the_namespace_has_the_standards_names_and_describes_itself(xp):
    assert [name for name in STANDARD.split() if not (hasattr(xp, name) and name in dir(xp))] == []
    info, x = xp.__array_namespace_info__(), xp.ones(2, dtype=xp.int8)
    assert x.__array_namespace__(api_version="2024.12") is xp and x.to_device(info.default_device()) is x
    assert info.devices() == [x.device] and info.capabilities()["data-dependent shapes"]
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert (xp.result_type(x, xp.uint8, 1), xp.iinfo(x).max, xp.finfo(xp.float32).eps) == (xp.int16, 127, 2**-23)


def test_put_and_kept_tensors_are_arrays_and_arrays_are_inputs(client):
    a = client.put(GRID)
    [b] = client.run_op("relu", [a - 5], keep=True)
    assert_array_equal((a + b)[::-1, 1].numpy(), (GRID + np.maximum(GRID - 5, 0))[::-1, 1])
    assert_array_equal(np.from_dlpack(GRID.T @ a * np.float32(2)), GRID.T @ GRID * 2)
    assert {a: 1, b: 2}[b] == 2 and len({a, b, a}) == 2 and a != None  # noqa: E711
    assert [float(row[0]) for row in a] == [0, 4, 8] and f"{a[1, 1]:.1f}" == "5.0" and 7 in a


def test_bfloat16(client):
    x = GRID.astype(ml_dtypes.bfloat16)
    a = client.put(x)
    assert_array_equal(client.xp.where(a > a[1], a * a, a).numpy(), np.where(x > x[1], x * x, x), strict=True)


def test_repr_shows_values_and_fetches_only_the_corners(client):
    assert repr(client.put([1.0, 2.0]) * 2) == "<ResidentTensor FP32 [2] [2., 4.]>"
    large = np.arange(10**6).reshape(1000, 1000)
    shown = np.array2string(large, separator=", ")
    assert repr(client.put(large)) == f"<ResidentTensor INT64 [1000, 1000]\n{shown}>"
    once = client.put(GRID, residency="not_kept")
    assert repr(once) == "<ResidentTensor FP32 [3, 4]>"
    assert_array_equal(once.numpy(), GRID)


@pytest.mark.parametrize(
    ("line", "error", "text"),
    [
        ("x + x.T", ValueError, "broadcast"),
        ("x @ x", ValueError, r"\(3, 4\) and \(3, 4\)"),
        ("x[3]", IndexError, "out of bounds"),
        ("x[[0, 5]]", IndexError, "index 5"),
        ("x[x]", IndexError, "integers"),
        ("x & x", TypeError, "bitwise_and"),
        ("x += xp.ones((2, 3, 4))", ValueError, "does not fit"),
        ("y = xp.arange(3); y /= 2", TypeError, "float64"),
        ("xp.sum(x, axis=2)", ValueError, "axis 2"),
        ("xp.sum(x, out=x)", TypeError, "out"),
        ("xp.max(x[:0])", ValueError, "empty"),
        ("xp.reshape(x, (5, -1))", ValueError, "size 12"),
        ("xp.zeros((2**20, 2**20))", ValueError, "too large"),
        ("x[(None,) * 31]", ValueError, "32 dimensions"),
        ("xp.zeros(3, device='cpu')", ValueError, "device"),
        ("xp.asarray(GRID, copy=False)", ValueError, "copy=False"),
        ("bool(x)", ValueError, "ambiguous"),
        ("x * 1j", TypeError, "complex"),
        ("xp.reciprocal(xp.arange(3))", TypeError, "reciprocal for int64"),
        ("xp.linalg", AttributeError, "linalg"),
        ("xp.fft", AttributeError, "fft"),
        ("y = GRID.copy(); y += x", TypeError, r"\.numpy\(\)"),
        ("xp.broadcast_to(x, (2, 3, 4))[0] = 1", ValueError, "read-only"),
        ("xp.reshape(x, (-1,))[0] = 1", ValueError, "copy=True"),
        ("y = xp.reshape(x, (-1,)); x += 1; y + 1", ValueError, "changed since"),
        ("x.free(); x + 1", NotFoundError, "freed"),
    ],
)
def test_the_wrong_line_raises_with_no_server(line, error, text):
    with tensorpier.Client("http://127.0.0.1:0", retries=0) as client, pytest.raises(error, match=text):
        exec(line, {"xp": client.xp, "x": client.xp.asarray(GRID) * 2, "GRID": GRID})


def test_what_only_the_server_can_see_fails_the_fetch_and_no_other(xp):
    x = xp.asarray(GRID) + 1
    two = xp.arange(3)
    wrong, right = [x[two + 1], x[two, two + 2], two ** (two - 1)], xp.sum(x)
    assert float(right) == 78
    for each in wrong:
        with pytest.raises(InvalidRequestError):
            each.numpy()


def test_writes_reach_aliases_and_views_as_in_numpy(client):
    def script(x, xp):
        alias, row, column, scalar = x, x[1], x.T[::-1][0], x[0, 0]
        earlier, copy, chosen = x + 1, xp.asarray(x, copy=True), x[[0, 1]]
        x += 1
        row *= 2
        x[0][1] = -1
        x[1:] += x[:-1]
        column[column > 10] = 0.5
        chosen[...] = 9
        alone = xp.reshape(x * 2, (-1,))
        alone[::5] = 0
        total = before = xp.sum(x)
        total += 1
        x[xp.argmax(x[:, 0])][2] = 7
        counter = same = xp.asarray(0)
        counter += 1
        return total, before, same, alias, row, column, scalar, earlier, copy, chosen, alone

    for ours, theirs in zip(script(client.put(GRID), client.xp), script(GRID.copy(), np), strict=True):
        assert_array_equal(ours.numpy(), theirs, strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_random_views_writes_and_fetches_agree_with_numpy(client, seed):
    random, xp = np.random.default_rng(seed), client.xp
    lines = ["c = a[::-1]", "c = a.T", "c = a[:, ::-1]", "c = a + b", "c = a[[0, 0, 2]]", "c = xp.flip(a)", "c = +a"]
    lines += ["a += b", "a[1] = b[:, 0]", "a[a > 4] = 1", "a[0][1:] -= 2", "a[...] = b.T", "a[[0, 2], [1, 1]] = 5"]
    pairs = [(client.put(GRID[:, :3]), GRID[:, :3].copy())]
    for _ in range(60):
        line, (a, b) = random.choice(lines), (pairs[each] for each in random.integers(len(pairs), size=2))
        scopes = [{"xp": module, "a": a[side], "b": b[side]} for side, module in enumerate((xp, np))]
        for scope in scopes:
            exec(line, scope)
        if "c" in scopes[0]:
            pairs = [*pairs[-3:], (scopes[0]["c"], scopes[1]["c"])]
        if random.random() < 0.15:
            assert_array_equal(a[0].numpy(), a[1], line)
    for ours, theirs in pairs:
        assert_array_equal(ours.numpy(), theirs)


@pytest.mark.slow
def test_on_each_backend(on_device):
    xp = on_device.xp
    x = on_device.put(GRID) * 2
    [y] = on_device.run_op("relu", [x - 9], keep=True)
    expected = np.maximum(GRID * 2 - 9, 0)
    assert_array_equal(xp.where(y > 2, y, -x)[:, ::-1].numpy(), np.where(expected > 2, expected, -2 * GRID)[:, ::-1])


def test_results_outlive_the_tensors_that_they_were_made_from(client):
    with client.put(GRID) as a:
        doubled, view, written = a * 2, a[0], client.xp.zeros((2, 4), dtype=a.dtype)
        row = written[0]
        row += a[1]
    once = client.put(GRID, residency="not_kept")
    negated = -once
    with pytest.raises(NotFoundError):
        once.numpy()
    assert [each.numpy().sum() for each in (doubled, view, written, negated)] == [132, 6, 22, -66]


def test_views_of_a_freed_tensor_have_its_last_values(client):
    with client.put(GRID) as a:
        first, second = a[0], a[1]
        a += 1
        client.run_op("relu", [a])
    with pytest.raises(ValueError, match="freed tensor"):
        first += 1
    assert_array_equal(second.numpy(), GRID[1] + 1)
    del second
    first += 1
    assert_array_equal(first.numpy(), GRID[0] + 2)


def test_an_op_that_writes_to_a_tensor_does_not_change_earlier_results(client):
    xp, step = client.xp, np.ones((1, 1, 4), np.float32)
    keys = client.put(np.zeros((1, 2, 4), np.float32))
    values = xp.asarray(keys, copy=True)
    before = xp.sum(keys)
    client.run_op("attention", [step, step, 2 * step, keys, values], {"pos": 0})
    assert [float(each) for each in (before, xp.sum(keys), xp.sum(values))] == [0, 4, 8]

    def build(graph):
        return {"y": graph.run_op("attention", [step, step, step, keys, values], {"pos": 1})[0]}

    with client.computation(build) as attend:
        before = xp.sum(keys)
        attend.run({})
        assert [float(before), float(xp.sum(keys))] == [4, 8]
        with pytest.raises(ValueError, match="constant"):
            keys += 1


def test_a_map_takes_an_array_that_changes_between_its_items(client):
    def items(x):
        for _ in range(20):
            x += 1
            yield [x]

    results = client.map_op("relu", items(client.put(GRID)), progress=False)
    assert [each[0, 0] for [each] in results] == list(range(1, 21))


def test_an_async_client_says_that_it_has_no_xp():
    with pytest.raises(AttributeError, match="only a Client"):
        _ = tensorpier.AsyncClient.xp.fget(None)
