"""What each op does to the batch axis, by domain and name. An op that is not here ends the proof."""

from tensorpier_server.backends.onnx.rows.rules import (
    classical,
    constants,
    elementwise,
    indexing,
    products,
    recurrent,
    reductions,
    reshaping,
    spatial,
    stacking,
)
from tensorpier_server.backends.onnx.rows.step import Rule

_STANDARD = (constants, elementwise, indexing, products, recurrent, reductions, reshaping, spatial, stacking)

RULES: dict[tuple[str, str], Rule] = {
    **{("", op): rule for family in _STANDARD for op, rule in family.RULES.items()},
    **{("ai.onnx.ml", op): rule for op, rule in classical.RULES.items()},
}
