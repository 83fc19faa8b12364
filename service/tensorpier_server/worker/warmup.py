"""`model_warmup`: made-up requests that a worker runs before it reports a model as loaded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.devices.driver import Stream
from tensorpier_server.spec.config_tensors import Listing
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import Sample
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Runner, Scope, time_limit
from tensorpier_server.spec.signature import Signature
from tensorpier_server.spec.tensors import DeviceTensors
from tensorpier_server.spec.warmup_inputs import inputs_of


class Warmup(NamedTuple):
    """A model's warm-up samples, and the limits that they run under."""

    samples: Sequence[Sample]
    listing: Listing
    max_run_seconds: float

    def run(self, runner: Runner, signature: Signature, device: Device, stream: Stream) -> None:
        for sample in self.samples:
            try:
                given = inputs_of(sample, self.listing, signature, device.run_memory)
                inputs: DeviceTensors = signature.check_inputs("the model", given)
                if runner.on_device:
                    inputs = {name: stream.upload(array) for name, array in inputs.items()}
                for _ in range(sample.runs):
                    self._run_once(runner, inputs, tuple(signature.outputs), stream)
            except OdlaError as failure:
                raise failure.cause.error(f"{sample.label} failed: {failure}") from None
        runner.trim()  # an idle model keeps no working memory

    def _run_once(self, runner: Runner, inputs: DeviceTensors, outputs: tuple[str, ...], stream: Stream) -> None:
        try:
            with time_limit(self.max_run_seconds) as interrupt:
                runner.run(inputs, outputs, None, scope := Scope(interrupt, np.empty, PrepackCache()))
                stream.record().synchronize()
            scope.verify()
        except OdlaError:
            if not interrupt.requested:
                raise
            raise Cause.TIMEOUT.error(
                f"a run was stopped at the limit of {self.max_run_seconds:g} seconds (max_run_seconds)"
            ) from None
