"""The ai.onnx.ml ops, which run over `[samples, features]`."""

from tensorpier_server.backends.onnx.rows.alignment import require_same_rows
from tensorpier_server.backends.onnx.rows.rules.elementwise import unary
from tensorpier_server.backends.onnx.rows.rules.reshaping import regroup
from tensorpier_server.backends.onnx.rows.sizes import ONE, Size, product
from tensorpier_server.backends.onnx.rows.step import Rule, Step, each
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Unproved


def _table(step: Step, index: int = 0) -> Value:
    source = step.tensor(index)
    source.require_batch_first()
    if source.rank != 2:
        # These ops read a vector as the features of one sample.
        raise Unproved("has an input that is not a table of samples")
    return source


def _per_feature(step: Step) -> Value:
    _table(step)
    return unary(step)


def _classifier(step: Step) -> list[Value]:
    source = _table(step)
    return [source.with_shape(source.shape[:1]), source.resized({1: step.symbols.fresh()})]


def _regressor(step: Step) -> Value:
    targets = step.attribute("targets" if step.op == "LinearRegressor" else "n_targets", 1)
    return _table(step).resized({1: Size(targets)})


def _one_hot_encoder(step: Step) -> Value:
    source = step.tensor(0)
    categories = step.attribute("cats_int64s") or step.attribute("cats_strings")
    return source.with_shape((*source.shape, Size(len(categories))))


def _feature_vectorizer(step: Step) -> Value:
    tables = [_table(step, index) for index in range(step.input_count)]
    require_same_rows(*tables)
    return tables[0].resized({1: Size(sum(step.attribute("inputdimensions")))})


def _feature_extractor(step: Step) -> Value:
    data = step.tensor(0)
    data.forbid_batch_on([-1], "picks along")
    if data.rank == 1:
        indices = step.tensor(1)
        return regroup(indices.with_shape(indices.shape), (ONE, product(indices.shape)))
    return data.resized({data.rank - 1: product(step.shared(1).shape)})


RULES: dict[str, Rule] = {
    **each("Binarizer CategoryMapper LabelEncoder", unary),
    **each("Imputer Normalizer Scaler", _per_feature),
    **each("LinearClassifier SVMClassifier TreeEnsembleClassifier", _classifier),
    **each("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", _regressor),
    "ArrayFeatureExtractor": _feature_extractor,
    "FeatureVectorizer": _feature_vectorizer,
    "OneHotEncoder": _one_hot_encoder,
}
