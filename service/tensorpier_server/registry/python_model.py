"""What the engine knows of a Python model. Only its config says what it takes and gives."""

from collections.abc import Sequence

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.backends import PYTHON
from tensorpier_server.spec.config_tensors import Listed
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.signature import Signature, TensorSpec
from tensorpier_server.spec.tensors import Tensors


class PythonModel(Model):
    """A model that is handed its requests one by one, even in a batch. So none is padded, chunked or stacked."""

    def __init__(
        self, name: str, version: str, config: ModelConfig, counters: Counters, max_result_bytes: int, instances: int
    ) -> None:
        listing = config.listing
        own = Signature(_specs("input", listing.inputs), _specs("output", listing.outputs))
        fitted, links = listing.fit(own, by_position=False)
        written = config.message
        lists_inputs, lists_outputs = (written.input, written.output) if written else (None, None)
        signature = Signature(fitted.inputs, fitted.outputs, any_inputs=not lists_inputs, any_outputs=not lists_outputs)
        reason = "its config has no dynamic_batching"
        description = Description(
            signature, RowVerdict.UNKNOWN, reason, PYTHON, {}, links=links if any(links) else None
        )
        super().__init__(name, version, description, config, counters, max_result_bytes)
        self.instance_count = instances
        self.target.on_host, self.target.padding = True, None
        self._ragged = {each.name for each in written.input if each.allow_ragged_batch} if written else set()

    @property
    def batches_only_equal_lengths(self) -> bool:
        return False

    def job(self, given: Sequence[tuple[str, Array]], wanted: Sequence[str]) -> Job:
        """Its `row_shapes` is equal for jobs that may share a batch, and None for one that may not."""
        job = super().job(given, wanted)
        job.by_rows, job.size, job.row_shapes = False, job.size or 1, None
        if self.signature.any_outputs and not wanted:
            job.outputs = ()
        if self.target.max_batch_size:
            job.row_shapes = tuple(
                [(name, name in self._ragged or array.shape[1:]) for name, array in job.inputs.items()]
            )
        if self._links is not None:
            job.inputs, job.params = self.as_its_own(job.inputs), self._links
        return job

    def as_its_own(self, inputs: Tensors) -> Tensors:
        """With the shapes that the config's `reshape` gives them."""
        if (links := self._links) is None:
            return inputs
        return {name: array.reshape(links.own_input(name, array.shape)[1]) for name, array in inputs.items()}


def _specs(role: str, tensors: Sequence[Listed]) -> dict[str, TensorSpec]:
    specs = {}
    for listed in tensors:
        if listed.element is None:
            raise Cause.BAD_DTYPE.error(f"{role} {quoted(listed.name)} of its config has no data_type")
        specs[listed.name] = TensorSpec(listed.name, listed.element, None, listed.optional)
    return specs
