"""A static proof that an ONNX model treats each row of its inputs on its own, so that requests can be batched."""

from tensorpier_server.backends.onnx.rows.proof import prove_rows
from tensorpier_server.backends.verdicts import RowProof
from tensorpier_server.spec.description import RowVerdict

__all__ = ["RowProof", "RowVerdict", "prove_rows"]
