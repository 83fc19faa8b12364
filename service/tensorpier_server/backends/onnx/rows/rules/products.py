"""Matrix products, each written as the einsum that it is."""

from collections.abc import Hashable

from tensorpier_server.backends.onnx.rows.alignment import broadcast, contract
from tensorpier_server.backends.onnx.rows.sizes import ONE, Size
from tensorpier_server.backends.onnx.rows.step import Rule, Step
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Unproved


def _product(step: Step, left: Value, right: Value) -> Value:
    left_labels: list[Hashable] = [*range(2 - left.rank, 0), "m", "k"] if left.rank > 1 else ["k"]
    right_labels: list[Hashable] = [*range(2 - right.rank, 0), "k", "n"] if right.rank > 1 else ["k"]
    stacked = range(2 - max(left.rank, right.rank), 0)
    kept = [*stacked, *(label for label in "mn" if label in left_labels + right_labels)]
    return contract(step.symbols, [(left, left_labels), (right, right_labels)], kept)


def _matmul(step: Step) -> Value:
    return _product(step, step.tensor(0), step.tensor(1))


def _fused_matmul(step: Step) -> Value:
    operands = []
    for index, letter in enumerate("AB"):
        value = step.tensor(index)
        shape = list(value.shape)
        if step.attribute(f"transBatch{letter}"):
            shape.insert(value.rank - 2, shape.pop(0))
        if step.attribute(f"trans{letter}"):
            shape[-2:] = reversed(shape[-2:])
        operands.append(value.with_shape(shape))
    return _product(step, *operands)


def _packed_matmul(step: Step) -> Value:
    """The weights have a few bits each. Where the input is quantized too, each block of a row has its own scale."""
    if not step.attribute("transB", 1):
        raise Unproved("is not known to keep rows apart")
    return _product(step, step.tensor(0), Value((Size(step.attribute("K")), Size(step.attribute("N")))))


def _with_bias(step: Step, result: Value, index: int | None) -> Value:
    if index is None or not step.has(index):
        return result
    return broadcast(step.symbols, result, step.tensor(index) if result.batched else step.shared(index))


def _quantized_matmul(parameters: dict[int, tuple[int, ...]], bias: int | None = None) -> Rule:
    """`parameters` gives, for the input index of each operand, those of its scales and zero points."""

    def rule(step: Step) -> Value:
        for operand, indices in parameters.items():
            per_axis = any(size != ONE for index in indices if step.has(index) for size in step.shared(index).shape)
            if per_axis and step.tensor(operand).batched:
                raise Unproved("has scales that may vary along the batch axis")
        if bias is not None and step.has(bias):
            step.shared(bias)
        return _with_bias(step, _product(step, *map(step.tensor, parameters)), bias)

    return rule


def _gemm(step: Step, weights: int = 1, bias: int = 2) -> Value:
    left = (step.tensor(0), "km" if step.attribute("transA") else "mk")
    right = (step.tensor(weights), "nk" if step.attribute("transB") else "kn")
    return _with_bias(step, contract(step.symbols, [left, right], "mn"), bias)


def _quantized_gemm(step: Step) -> Value:
    step.shared(3)  # The weights may have a scale for each column.
    return _gemm(step, weights=3, bias=6)


def _einsum(step: Step) -> Value:
    terms, arrow, result = step.attribute("equation").decode().replace(" ", "").partition("->")
    operands = [
        (value, _labels(term, value.rank - len(term.replace("...", ""))))
        for value, term in zip(step.tensors(), terms.split(","), strict=True)
    ]
    if any(len(set(labels)) < len(labels) for _, labels in operands):
        raise Unproved("takes a diagonal")
    if not arrow:
        if terms != terms.lower():
            raise Unproved("leaves the order of its output axes implicit")
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    unnamed = max(sum(isinstance(label, int) for label in labels) for _, labels in operands)
    return contract(step.symbols, operands, _labels(result, unnamed))


def _labels(term: str, unnamed: int) -> list[Hashable]:
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]


RULES: dict[str, Rule] = {
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _quantized_matmul({0: (2,), 1: (3,)}),
    "QLinearMatMul": _quantized_matmul({0: (1, 2, 6, 7), 3: (4, 5, 6, 7)}),
}
MICROSOFT_RULES: dict[str, Rule] = {
    "FusedGemm": _gemm,
    "FusedMatMul": _fused_matmul,
    "MatMulBnb4": _packed_matmul,
    "MatMulIntegerToFloat": _quantized_matmul({0: (2, 4), 1: (3, 5)}, bias=6),
    "MatMulNBits": _packed_matmul,
    "QGemm": _quantized_gemm,
}
