"""Buckets: the few fixed shapes that a model's batches are padded up to, so that one CUDA graph serves many."""

from typing import NamedTuple, TypeAlias

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Shape
from tensorpier_server.spec.backends import PYTORCH
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.jobs import Padding
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.padding import padding_for
from tensorpier_server.spec.shape_rules import ShapeRules
from tensorpier_server.spec.signature import FREE, Signature

InputShapes: TypeAlias = tuple[Shape, ...]  # in the order of `Buckets.names`

_SHORTEST_LENGTH = 16
_NO_PADDING = Padding({}, {})


class Bucket(NamedTuple):
    """The input shapes of one graph, and the axes on which it also takes smaller inputs."""

    shapes: InputShapes
    pads_rows: bool = False
    pads_length: bool = False

    @property
    def pads(self) -> bool:
        return self.pads_rows or self.pads_length


class Buckets:
    """Maps a batch's shapes to buckets, within what the model's rows, its config and its exported ranges allow."""

    def __init__(self, description: Description, options: ModelOptions) -> None:
        """`description` is the backend's own, before a config renames anything."""
        self.names = tuple(description.signature.inputs)
        vouched = description.rows is RowVerdict.UNKNOWN and options.batch_across_tenants is True
        # A declaration lets requests share a batch, but adds no rows that nobody sent.
        self._pads_rows = description.rows is RowVerdict.INDEPENDENT or vouched
        batched = self._pads_rows or (description.rows is RowVerdict.UNKNOWN and options.rows_declared)
        self.padding = _own_padding(description, options) if batched else _NO_PADDING
        self._max_rows = options.max_batch_size if batched else 0
        self._rules: ShapeRules | None = description.shape_rules
        self._specs = tuple(description.signature.inputs.values())
        self._padded = tuple(name in self.padding.inputs for name in self.names)

    def candidates(self, shapes: InputShapes) -> list[Bucket]:
        """The buckets that could serve these shapes, the most general first. The last is the shapes themselves."""
        found = []
        if 0 < (rows := self.rows_of(shapes)) <= self._max_rows and self._were_traced(shapes):
            if length := self.length_of(shapes):
                # Coarser steps, since there is a graph for each pair of a batch size and a length.
                longer = max(_SHORTEST_LENGTH, round_up(length, 2))
                more_rows = round_up(rows, 2) if self._pads_rows else rows
                found.append(Bucket(self._grown(shapes, more_rows, longer), self._pads_rows, True))
            if self._pads_rows:
                found.append(Bucket(self._grown(shapes, round_up(rows, 3), length), True))
        return [*found, Bucket(shapes)]

    def fits(self, shapes: InputShapes, bucket: Bucket) -> bool:
        """Whether padding can turn these shapes into the bucket's."""
        if not bucket.pads or not self._were_traced(shapes):
            return shapes == bucket.shapes
        rows = self.rows_of(shapes)
        most_rows = self.rows_of(bucket.shapes) if bucket.pads_rows else rows
        length = self.length_of(shapes)
        most_length = self.length_of(bucket.shapes) if bucket.pads_length else length
        within = 0 < rows <= most_rows and (0 < length <= most_length or not bucket.pads_length)
        return within and self._resized(shapes, most_rows, most_length) == bucket.shapes

    def smaller(self, bucket: Bucket) -> InputShapes:
        """Shapes that need padding on every axis that the bucket pads, as far as the model takes them."""
        shapes = bucket.shapes
        if bucket.pads_rows and (rows := self.rows_of(shapes)) > 1:
            shapes = self._if_allowed(self._resized(shapes, rows - 1, 0), shapes)
        if bucket.pads_length and (length := self.length_of(shapes)) > 2:
            shapes = self._if_allowed(self._resized(shapes, self.rows_of(shapes), length * 3 // 4), shapes)
        return shapes

    def rows_of(self, shapes: InputShapes) -> int:
        """The first axis that all inputs share, or 0."""
        rows = {shape[0] if shape else 0 for shape in shapes}
        return rows.pop() if len(rows) == 1 else 0

    def length_of(self, shapes: InputShapes) -> int:
        """The second axis that all padded inputs share, or 0."""
        lengths = {shape[1] if shape[1:] else 0 for shape, padded in zip(shapes, self._padded, strict=True) if padded}
        return lengths.pop() if len(lengths) == 1 else 0

    def _grown(self, shapes: InputShapes, rows: int, length: int) -> InputShapes:
        """The largest shapes that the model takes, up to this many rows and this length."""
        for fewer in range(min(rows, self._max_rows), self.rows_of(shapes), -1):
            if self._allows(grown := self._resized(shapes, fewer, 0)):
                shapes = grown
                break
        for shorter in range(length, self.length_of(shapes), -1):
            if self._allows(grown := self._resized(shapes, self.rows_of(shapes), shorter)):
                return grown
        return shapes

    def _resized(self, shapes: InputShapes, rows: int, length: int) -> InputShapes:
        """A length of 0 leaves the second axis as it is."""
        return tuple(
            (rows, length, *shape[2:]) if padded and length else (rows, *shape[1:])
            for shape, padded in zip(shapes, self._padded, strict=True)
        )

    def _if_allowed(self, shapes: InputShapes, otherwise: InputShapes) -> InputShapes:
        return shapes if self._allows(shapes) else otherwise

    def _allows(self, shapes: InputShapes) -> bool:
        for spec, shape in zip(self._specs, shapes, strict=True):
            if any(fixed not in (FREE, size) for fixed, size in zip(spec.shape or (), shape, strict=False)):
                return False
        named = dict(zip(self.names, shapes, strict=True))
        rules = self._rules
        return rules is None or (rules.were_traced(named) and all(rule.holds(named) for rule in rules.rules))

    def _were_traced(self, shapes: InputShapes) -> bool:
        return self._rules is None or self._rules.were_traced(dict(zip(self.names, shapes, strict=True)))


def round_up(size: int, bits: int) -> int:
    """To this many significant bits: 3 adds under a quarter, and 2 under a half."""
    step = 1 << max(0, size.bit_length() - bits)
    return -(-size // step) * step


def _own_padding(description: Description, options: ModelOptions) -> Padding:
    """The config's padding, which uses the names that clients see, under the model's own names."""
    own = description.signature
    try:
        seen, links = options.listing.fit(own, by_position=description.backend == PYTORCH)
        own_inputs = {name: link.own_name for name, link in links.inputs.items()}
        own_outputs = {name: link.own_name for name, link in links.outputs.items()}
        shown = {own_outputs.get(name, name) for name in seen.outputs}
        # Outputs that the config hides are computed too, and compared in the self-check.
        outputs = {name: spec for name, spec in own.outputs.items() if name not in shown} | seen.outputs
        padding = padding_for(description._replace(signature=Signature(seen.inputs, outputs), links=links), options)
    except OdlaError:  # the load fails where the config is applied
        return _NO_PADDING
    reshapes = any(link.reshape for link in (*links.inputs.values(), *links.outputs.values()))
    if padding is None or reshapes or len(padding.outputs) < len(own.outputs):
        return _NO_PADDING
    return Padding(
        {own_inputs.get(name, name): value for name, value in padding.inputs.items()},
        {own_outputs.get(name, name): shape for name, shape in padding.outputs.items()},
    )
