"""Reads `model_warmup`: made-up requests that a worker runs before it reports a model as loaded."""

from pathlib import Path

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.registry.labels import inside
from tensorpier_server.spec.config_tensors import element_of
from tensorpier_server.spec.load_specs import Sample, SampleInput
from tensorpier_server.spec.signature import FREE

MAX_RUNS = 10_000  # of all of a model's samples together
_DATA_FOLDER = "warmup"


def read_samples(folder: Path | None, config: inference_pb.ModelConfig) -> list[Sample]:
    samples = []
    for position, sample in enumerate(config.model_warmup):
        label = f"model_warmup {quoted(sample.name) if sample.name else position}"
        if 0 < config.max_batch_size < sample.batch_size:
            raise Cause.BAD_SHAPE.error(
                f"{label} has a batch_size of {sample.batch_size}, over the max_batch_size of {config.max_batch_size}"
            )
        inputs = [_read_input(folder, label, name, given) for name, given in sorted(sample.inputs.items())]
        samples.append(Sample(label, sample.batch_size or 1, sample.count or 1, inputs))
    if (runs := sum(sample.runs for sample in samples)) > MAX_RUNS:
        raise Cause.TOO_LARGE.error(f"model_warmup has a count of {runs} runs; the limit is {MAX_RUNS}")
    return samples


def _read_input(folder: Path | None, label: str, name: str, given: inference_pb.ModelWarmup.Input) -> SampleInput:
    if FREE in given.dims:
        raise Cause.BAD_SHAPE.error(f"{label} gives input {quoted(name)} a size of -1, where it needs a real one")
    file = None
    if given.input_data_file:
        file = inside(folder, "input_data_file", given.input_data_file, _DATA_FOLDER)
    return SampleInput(name, element_of(given.data_type), tuple(given.dims), given.random_data, file)
