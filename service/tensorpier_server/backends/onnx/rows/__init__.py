"""A static proof that an ONNX model treats each row of its inputs on its own, so that requests can be batched."""

from tensorpier_server.backends.onnx.rows.output_sizes import output_sizes
from tensorpier_server.backends.onnx.rows.proof import prove_rows
from tensorpier_server.backends.verdicts import RowProof
from tensorpier_server.spec.description import RowVerdict

__all__ = ["RowProof", "RowVerdict", "output_sizes", "prove_rows"]
