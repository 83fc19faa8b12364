"""Device ops on resident BF16 tensors, against the calls that a torch program would make.

Ours is the device time that the server reports for one call, which includes launching its kernels and keeping its
result. torch's is the mean of calls made back to back, which hides its launches.
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import tensorpier
from benchmarks import repositories, servers
from benchmarks.measuring import print_header, print_row

_TARGET = 0.7
_WARMING_CALLS, _CALLS = 3, 10
_TOLERANCE = 0.02  # torch rounds to BF16 after each of its kernels


class _Sizes(NamedTuple):
    side: int  # of a square matrix, and a prompt's tokens
    rows: int
    context: int
    images: int


_MEDIUM_AND_LARGE = _Sizes(4096, 4096, 4096, 64), _Sizes(8192, 32768, 131_072, 128)
_TINY = _Sizes(32, 32, 32, 1), _Sizes(64, 128, 256, 1)


class _Case(NamedTuple):
    op: str
    shapes: list  # an input that is not random is given as a tensor
    native: Callable
    params: dict | None = None


def _attention(q, k, v, k_cache, v_cache):
    keys, values = (k_cache, v_cache) if q.shape[1] == 1 else (k, v)
    y = functional.scaled_dot_product_attention(q[None], keys[None], values[None], is_causal=keys is k, enable_gqa=True)
    return y[0].transpose(0, 1)


def _rope(x, positions, sin, cos):
    sin, cos = (table[positions].repeat(1, 2)[:, None] for table in (sin, cos))
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _causal_softmax(x):
    return x.masked_fill(torch.ones(x.shape[1:], dtype=torch.bool, device=x.device).triu(1), -torch.inf).softmax(-1)


def _cases(side, rows, context, images):
    square, tall = (side, side), (rows, side)
    prompt, token, cache = (8, side, 128), (8, 1, 128), (8, context, 128)
    return {
        "gemm": _Case("gemm", [square, square], torch.matmul),
        "gemm, one row": _Case("gemm", [(1, rows), tall], torch.matmul),
        "fully_connected": _Case("fully_connected", [square, square], functional.linear),
        "attention, prefill": _Case("attention", [(32, side, 128), *[prompt] * 4], _attention),
        "attention, decode": _Case(
            "attention", [(32, 1, 128), token, token, cache, cache], _attention, {"pos": context - 1}
        ),
        "rms_norm": _Case("rms_norm", [tall, (side,)], lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5)),
        "add_rms_norm": _Case(
            "add_rms_norm", [tall, tall, (side,)], lambda a, b, w: functional.rms_norm(a + b, w.shape, w, 1e-5)
        ),
        "swiglu": _Case("swiglu", [tall, tall], lambda up, gate: up * functional.silu(gate)),
        "rope": _Case("rope", [(rows, 32, 128), torch.arange(rows), (rows, 64), (rows, 64)], _rope, {"algo": "neox"}),
        "causal_softmax": _Case("causal_softmax", [(4, *square)], _causal_softmax),
        "conv2d": _Case(
            "conv2d",
            [(images, 128, 56, 56), (256, 128, 3, 3)],
            lambda x, w: functional.conv2d(x, w, padding=1),
            {"padding": 1},
        ),
    }


def run(report, device, seconds):
    medium, large = (_cases(*sizes) for sizes in (_MEDIUM_AND_LARGE if report.on_gpu else _TINY))
    on = torch.device(repositories.torch_device(device))
    torch.manual_seed(0)
    with (
        servers.tensorpier("--device", device, "--max-request", "1GiB") as server,
        tensorpier.Client(f"http://{server.addresses['http']}") as pier,
    ):
        columns = "Medium: ours, torch", "Speed", "Large: ours, torch", "Speed", "Target, when large"
        print_header(f"Device ops on BF16 on {device}: milliseconds, and our speed over torch's", "Op", *columns)
        for label in large:
            with report.attempt(label):
                times = [_compare(pier, cases[label], on) for cases in (medium, large)]
                cells = [cell for own, other in times for cell in (f"{own:.3f}, {other:.3f}", f"{other / own:.2f}")]
                print_row(label, *cells, report.verdict(_TARGET, times[-1][1] / times[-1][0] >= _TARGET))


def _compare(pier, case, device):
    """Returns our milliseconds and torch's, once the results agree."""
    tensors = [
        torch.randn(each, device=device, dtype=torch.bfloat16) if isinstance(each, tuple) else each.to(device)
        for each in case.shapes
    ]
    if case.op == "attention":  # as the op leaves them
        for new, cache in zip(tensors[1:3], tensors[3:], strict=True):
            cache[:, -new.shape[1] :] = new
    with contextlib.ExitStack() as held:
        inputs = [held.enter_context(pier.put(_as_array(tensor))) for tensor in tensors]
        seconds = []
        for call in range(_WARMING_CALLS + _CALLS):
            outputs = pier.run_op(case.op, inputs, case.params, keep=True)
            seconds.append(outputs.device_seconds)
            if not call:
                got = torch.from_numpy(outputs[0].numpy().astype(np.float32)).to(device)
            for output in outputs:
                output.free()
    due = case.native(*tensors).float()
    if not (error := ((got - due).norm() / due.norm()).item()) <= _TOLERANCE:
        raise RuntimeError(f"{case.op} differs from torch by {error:.2g}")
    return 1e3 * statistics.median(seconds[_WARMING_CALLS:]), _milliseconds(lambda: case.native(*tensors), device)


def _as_array(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


def _milliseconds(call, device):
    for count in (_WARMING_CALLS, _CALLS):
        began = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize(device)
    return 1e3 * (time.perf_counter() - began) / _CALLS
