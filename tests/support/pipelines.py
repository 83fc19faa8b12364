"""A Hugging Face pipeline's runner, called in process."""

import json

import numpy as np
import pytest

from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.text import signature_of


class Pipeline:
    def __init__(self, folder, kind="cpu", **options):
        """It runs on the CPU whatever the `kind`, which only decides how rows are grouped."""
        from tensorpier_server.backends.transformers import pipelines
        from tensorpier_server.backends.transformers.checkpoint import Checkpoint
        from tensorpier_server.backends.transformers.tasks import task_of

        checkpoint = Checkpoint(folder, ModelOptions(**options), Device("cpu", kind, 2, 2**33, 2**31))
        self._loaded = pipelines.load(checkpoint, task_of(checkpoint))

    def __call__(self, rows, interrupt=None, **parameters):
        signature = signature_of(self._loaded.text)
        (given,), (wanted,) = signature.inputs, signature.outputs
        inputs = {given: np.array([row.encode() if isinstance(row, str) else row for row in rows], object)}
        scope = Scope(interrupt or Interrupt(), np.empty, PrepackCache())
        return [each.decode() for each in self._loaded.runner.run(inputs, (wanted,), parameters, scope)[wanted]]

    def results(self, rows, **parameters):
        return [json.loads(each) for each in self(rows, **parameters)]


def refusal(pipeline, rows, cause=Cause.BAD_REQUEST, **parameters):
    with pytest.raises(OdlaError) as raised:
        pipeline(rows, **parameters)
    assert raised.value.cause is cause, raised.value
    return str(raised.value)
