"""The inputs and outputs that a config lists, and how they fit the model's own."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tensorpier.protocol import inference_pb
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Shape, element_count
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec

# Triton's configs for PyTorch name tensors by their position, as in INPUT__0.
_POSITION = re.compile(r"__(\d{1,4})$")


class Listed(NamedTuple):
    """An input or output as a config lists it. What the config leaves out is None."""

    name: str
    element: ElementType | None
    dims: Shape | None
    reshape: Shape | None
    optional: bool


class Reshape(NamedTuple):
    """A config's `reshape`, from one shape to another. Neither holds the batch dimension."""

    source: Shape
    target: Shape
    batched: bool

    @property
    def is_in_order(self) -> bool:
        """Whether each free size of the target is the next free size of the source, as in Triton."""
        return self.source.count(FREE) == self.target.count(FREE) and _fixed(self.source) == _fixed(self.target)

    @property
    def is_possible(self) -> bool:
        if FREE in self.source:
            return self.is_in_order or self.target.count(FREE) <= 1
        return self.is_in_order or (self.target.count(FREE) == 1 and not _fixed(self.source) % _fixed(self.target))

    @property
    def keeps_rows(self) -> bool:
        return self.batched or (self.is_in_order and self.source[:1] == self.target[:1] == (FREE,))

    def of(self, label: str, shape: Sequence[int]) -> Shape:
        rows, sizes = shape[: self.batched], shape[self.batched :]
        if self.is_in_order and len(sizes) == len(self.source):
            free = iter([size for size, listed in zip(sizes, self.source, strict=True) if listed == FREE])
        else:
            free = iter([math.prod(sizes) // _fixed(self.target), *[1] * len(self.target)])
        result = [next(free) if size == FREE else size for size in self.target]
        if math.prod(result) != math.prod(sizes):
            raise Cause.BAD_SHAPE.error(
                f"{label} has shape {list(shape)}, which its config cannot reshape to {[*rows, *self.target]}"
            )
        return (*rows, *result)


class Link(NamedTuple):
    """How a tensor that clients see differs from the model's own."""

    own_name: str
    reshape: Reshape | None


class Links(NamedTuple):
    """The tensors that a config renames or reshapes, by the names that clients use."""

    inputs: Mapping[str, Link]
    outputs: Mapping[str, Link]

    @property
    def keep_rows(self) -> bool:
        links = [*self.inputs.values(), *self.outputs.values()]
        return all(link.reshape is None or link.reshape.keeps_rows for link in links)

    def own_input(self, name: str, shape: Shape) -> tuple[str, Shape]:
        own_name, reshape = self.inputs.get(name, (name, None))
        return own_name, shape if reshape is None else reshape.of(f"input {name!r}", shape)


def position_in(name: str) -> int | None:
    return int(found[1]) if (found := _POSITION.search(name)) else None


def element_of(data_type: int) -> ElementType | None:
    if data_type not in inference_pb.DataType.values():
        raise Cause.BAD_DTYPE.error(f"its config has the unknown data_type {data_type}")
    name = inference_pb.DataType.Name(data_type).removeprefix("TYPE_")
    return None if name == "INVALID" else ElementType["BYTES" if name == "STRING" else name]


def read_listed(role: str, tensors: Sequence[inference_pb.ModelInput | inference_pb.ModelOutput]) -> list[Listed]:
    listed: dict[str, Listed] = {}
    for tensor in tensors:
        label = f"{role} {quoted(tensor.name)} of its config"
        if not tensor.name or tensor.name in listed:
            raise Cause.BAD_REQUEST.error(f"{label} {'is listed twice' if tensor.name else 'has no name'}")
        dims, shape = tuple(tensor.dims), tuple(tensor.reshape.shape)
        for sizes in (dims, shape):
            element_count(label, [1 if size == FREE else size for size in sizes])
        # A free size cannot become a scalar, so there an empty reshape says nothing.
        reshapes = tensor.HasField("reshape") and bool(shape or FREE not in dims)
        if reshapes:
            way = Reshape(dims, shape, False) if role == "input" else Reshape(shape, dims, False)
            if 0 in dims + shape or not way.is_possible:
                raise Cause.BAD_SHAPE.error(f"{label} has dims {list(dims)}, and cannot reshape to {list(shape)}")
        optional = isinstance(tensor, inference_pb.ModelInput) and tensor.optional
        listed[tensor.name] = Listed(
            tensor.name,
            element_of(tensor.data_type),
            dims if dims or reshapes else None,
            shape if reshapes else None,
            optional,
        )
    return list(listed.values())


class Listing(NamedTuple):
    """The inputs, outputs and max_batch_size of a config."""

    inputs: Sequence[Listed] = ()
    outputs: Sequence[Listed] = ()
    max_batch_size: int | None = None

    def fit(self, own: Signature, by_position: bool, overrides: Container[str] = ()) -> tuple[Signature, Links]:
        """Applies the config to the model's own signature, and returns what clients see.

        As in Triton, a list of outputs hides those that it leaves out. `overrides` need have no batch dimension.
        """
        inputs, input_links = self._fit_all("input", self.inputs, own.inputs, by_position, overrides)
        outputs, output_links = self._fit_all("output", self.outputs, own.outputs, by_position, ())
        if self.outputs:
            outputs = {listed.name: outputs[listed.name] for listed in self.outputs}
        return Signature(inputs, outputs), Links(input_links, output_links)

    def leaves_out_rows(self, dims: Shape, own: Shape | None) -> bool:
        """Whether `dims` omits the batch dimension. Without a max_batch_size, the model's own rank tells."""
        if self.max_batch_size is None:
            return own is not None and len(own) == len(dims) + 1 and own[0] == FREE
        return self.max_batch_size > 0

    def rules_out_rows(self, seen: Signature) -> bool:
        """Whether Triton would take the model to have no batch dimension.

        It infers one only if it has a list to complete.
        """
        if self.max_batch_size is not None:
            return self.max_batch_size == 0
        outputs = [(listed.dims, seen.outputs[listed.name].dims()) for listed in self.outputs]
        return bool(self.inputs) and any(dims is not None and len(dims) == len(whole) for dims, whole in outputs)

    def _fit_all(
        self,
        role: str,
        tensors: Sequence[Listed],
        own: Mapping[str, TensorSpec],
        by_position: bool,
        overrides: Container[str],
    ) -> tuple[dict[str, TensorSpec], dict[str, Link]]:
        specs, links, unlisted = {}, {}, dict(own)
        for position, listed in enumerate(tensors):
            own_name = listed.name
            if by_position and own_name not in own:
                number = position if (index := position_in(own_name)) is None else index
                own_name = dict(enumerate(own)).get(number, own_name)
            if own_name not in unlisted:
                if listed.optional:  # such as an initializer that the model does not list as an input
                    continue
                raise Cause.BAD_REQUEST.error(
                    f"its config lists the {role} {quoted(listed.name)}, but the model has the {role}s "
                    + (", ".join(map(repr, own)) or "none")
                )
            spec = unlisted.pop(own_name)
            rules = self._replace(max_batch_size=_batch_size_by_rank(listed, spec)) if own_name in overrides else self
            specs[listed.name], reshape = rules._fit(role, listed, spec)
            if reshape is not None or own_name != listed.name:
                links[listed.name] = Link(own_name, reshape)
        return specs | unlisted, links

    def _fit(self, role: str, listed: Listed, own: TensorSpec) -> tuple[TensorSpec, Reshape | None]:
        label, spec = f"{role} {quoted(listed.name)}", own._replace(name=listed.name)
        if listed.element not in (None, own.element):
            raise Cause.BAD_DTYPE.error(
                f"its config says that {label} is {listed.element.name}, but in the model it is {own.element.name}"
            )
        if (dims := listed.dims) is None:
            return spec, None
        if own.shape == () and listed.reshape is None and set(dims) == {1}:  # Triton's way to list a scalar
            listed = listed._replace(reshape=())
        sizes = dims if listed.reshape is None else listed.reshape
        batched = self.leaves_out_rows(sizes, own.shape)
        said = (FREE,) * batched + sizes
        if (shape := _narrower(said, own.shape)) is None:
            hint = "; with max_batch_size above 0, and only then, dims leaves out the batch dimension"
            raise Cause.BAD_SHAPE.error(
                f"its config gives {label} the shape {list(said)}, but in the model it has {own.dims()}"
                + hint * (abs(len(said) - len(own.dims())) == 1)
            )
        if listed.reshape is None:
            return spec._replace(shape=shape), None
        ends = (dims, sizes) if role == "input" else (sizes, dims)
        return spec._replace(shape=shape[:batched] + dims), Reshape(*ends, batched)


def _batch_size_by_rank(listed: Listed, own: TensorSpec) -> int:
    """1 if the model's tensor has one more axis than the config gives it, and otherwise 0."""
    sizes = listed.dims if listed.reshape is None else listed.reshape
    return int(len(own.dims()) == len(sizes or ()) + 1)


def _fixed(shape: Shape) -> int:
    return abs(math.prod(shape))


def _narrower(said: Shape, own: Shape | None) -> Shape | None:
    """The shape that satisfies both. None if they contradict each other."""
    if own is None:
        return said
    pairs = list(zip(said, own, strict=False))
    if len(said) != len(own) or any(FREE not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(map(max, pairs))
