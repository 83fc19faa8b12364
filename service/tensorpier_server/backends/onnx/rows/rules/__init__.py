"""What each op does to the batch axis, by domain and name. An op that is not here ends the proof."""

from tensorpier_server.backends.onnx.rows.rules import (
    attention,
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

# These families also have ops that ONNX Runtime's optimizer and quantizer write.
_EXTENDED = (attention, elementwise, indexing, products, reductions, spatial, stacking)
_STANDARD = (*_EXTENDED, constants, recurrent, reshaping)

RULES: dict[tuple[str, str], Rule] = {
    **{("", op): rule for family in _STANDARD for op, rule in family.RULES.items()},
    **{("ai.onnx.ml", op): rule for op, rule in classical.RULES.items()},
    **{("com.microsoft", op): rule for family in _EXTENDED for op, rule in family.MICROSOFT_RULES.items()},
}
