"""Decides whether a model's requests may share a batch and, if not, what the operator can do about it."""

from typing import NamedTuple

from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.load_specs import DEFAULT_BATCH_SIZE, ModelOptions
from tensorpier_server.spec.signature import FREE

_DECLARE = (
    f"if no row affects another, `max_batch_size: {DEFAULT_BATCH_SIZE} dynamic_batching {{ }}` in a config.pbtxt "
    "batches it within each tenant, and the setting batch_across_tenants across them"
)
_EXPORT = "to batch it, export it with a free first axis, of 1 or more rows, on every input"
_MIXES = "there is no cure, as a batch would change its results"


class Batchability(NamedTuple):
    """Whether a model is batched, with the reason and the cure for the log and the banner."""

    batched: bool
    reason: str
    cure: str = ""


def batchability(description: Description, options: ModelOptions) -> Batchability:
    signature, rules, links = description.signature, description.shape_rules, description.links
    if options.max_batch_size == 0:
        return Batchability(False, "its config sets max_batch_size to 0", "to batch it, raise that or leave it out")
    if description.backend.own_processes:
        if options.batch_across_tenants:
            return Batchability(True, "batch_across_tenants vouches that its rows are independent")
        if options.rows_declared:
            return Batchability(True, "its config asks for that, but only within each tenant (batch_across_tenants)")
        return Batchability(False, description.rows_reason, _DECLARE)
    if rules is not None and rules.least_rows > 1:
        return Batchability(False, f"it was exported for at least {rules.least_rows} rows", _EXPORT)
    if links is not None and not links.keep_rows:
        return Batchability(False, "its config reshapes the first axis", "to batch it, reshape only the axes after it")
    if description.rows is RowVerdict.INDEPENDENT:
        apart = ", but only within each tenant (batch_across_tenants)" * (options.batch_across_tenants is False)
        return Batchability(True, "its rows are proved independent" + apart)
    for spec in signature.inputs.values():
        if spec.shape is not None and spec.shape[:1] != (FREE,):
            return Batchability(False, f"input {spec.name!r} has shape {spec.dims()}, with no free first axis", _EXPORT)
    if description.rows is RowVerdict.MIXED:
        return Batchability(False, description.rows_reason, _MIXES)
    if any(spec.sequence or spec.optional for spec in signature.outputs.values()):
        return Batchability(
            False, "not all of its outputs are plain tensors", "to batch it, export it with tensors as outputs"
        )
    if options.batch_across_tenants:
        return Batchability(True, "batch_across_tenants vouches that its rows are independent")
    if not options.rows_declared:
        return Batchability(False, description.rows_reason, _DECLARE)
    return Batchability(
        True,
        (
            "its config declares its rows independent, so only within each tenant, and never in chunks "
            f"(batch_across_tenants); there is no proof, as {description.rows_reason}"
        ),
    )
