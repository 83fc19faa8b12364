"""The bmcpu test vectors: each case gives its params both by name and as the bytes of the op's C struct."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tensorpier_server.ops.registry import bmcpu_ops

VECTORS = Path(__file__).parent / "vectors"
# The params that are in no struct, and so travel beside its bytes.
EXTRAS = {"num_outputs", "return_indices", "return_index", "return_lod", "padding_idx", "output_size"}


@dataclass(frozen=True, repr=False, eq=False)
class VectorCase:
    op: str
    number: int
    name: str
    params: dict
    struct: bytes
    extras: dict
    inputs: list
    outputs: list
    tolerance: float

    def __repr__(self):
        return f"{self.op}-{self.name}"

    def check(self, outputs):
        assert [(got.shape, got.dtype) for got in outputs] == [(due.shape, due.dtype) for due in self.outputs]
        for got, due in zip(outputs, self.outputs, strict=True):
            if due.dtype.kind == "f":
                np.testing.assert_allclose(got, due, rtol=self.tolerance, atol=self.tolerance)
            else:
                np.testing.assert_array_equal(got, due)


@cache
def load_cases():
    return [case for op in bmcpu_ops() for case in _cases_in(VECTORS / f"{op.name}.json")]


def _cases_in(path):
    listing = json.loads(path.read_text())
    with np.load(path.with_suffix(".npz")) as arrays:
        return [
            VectorCase(
                op=listing["op"],
                number=listing["op_type"],
                name=case["name"],
                params=case["params"],
                struct=bytes.fromhex(case["param_hex"]),
                extras={name: value for name, value in case["params"].items() if name in EXTRAS},
                inputs=[arrays[key] for key in case["inputs"]],
                outputs=[arrays[key] for key in case["outputs"]],
                tolerance=case["tol"],
            )
            for case in listing["cases"]
        ]
