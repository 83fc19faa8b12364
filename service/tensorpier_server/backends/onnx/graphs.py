"""CUDA graphs for an ONNX model: a second session records them, and the first serves whatever they do not."""

import queue
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import onnxruntime
import torch

from tensorpier_server.backends import self_check
from tensorpier_server.backends.cuda_graphs import BucketGraphs, Recording, free_bytes
from tensorpier_server.backends.device_runs import INDEX_FLAGS
from tensorpier_server.backends.onnx import binding, errors
from tensorpier_server.backends.onnx.runner import OnnxRunner, run_options
from tensorpier_server.common.releases import release_of
from tensorpier_server.devices.capture_mode import ignore_other_threads_captures
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.tensors import DeviceTensors

# In earlier ones, a graph with a Concat, Split or GatherND reads host memory that later runs reuse. It goes wrong only
# after its self-check.
_OLDEST_RELEASE = (1, 32)
# Of run_memory. The second session has its own copy of the weights, and models this large gain little from graphs.
_LARGEST_WEIGHTS = 1 / 8

# A capture takes in all that is queued on its stream, so each of these sessions has a stream to itself.
_free_streams: queue.SimpleQueue[int] = queue.SimpleQueue()
for _number in range(binding.GRAPH_STREAMS):
    _free_streams.put(binding.SHARED_STREAMS + _number)


def obstacle(runner: OnnxRunner, device: Device) -> str | None:
    """Why the model can have no graphs, if that is known beforehand."""
    if release_of(onnxruntime) < _OLDEST_RELEASE:
        return "they need ONNX Runtime {}.{} or later".format(*_OLDEST_RELEASE)
    if runner.source.has_control_flow:
        return "it has control flow"
    if runner.overrides:
        return "requests may replace its initializers"
    if runner.bound is None or not runner.bound.only_queues:
        return "one of its inputs or outputs goes through the host"
    if runner.source.size > _LARGEST_WEIGHTS * device.run_memory:
        return "a second copy of its weights would take over an eighth of run_memory"
    return None


class GraphRunner:
    """Replays a CUDA graph where there is one for the batch, and otherwise calls the plain runner."""

    on_device = True

    def __init__(self, plain: OnnxRunner, description: Description, options: ModelOptions, device: Device) -> None:
        self._plain = plain
        specs = (*plain.signature.inputs.values(), *plain.signature.outputs.values())
        tolerance = self_check.tolerance(options.precision, *(spec.element for spec in specs))
        self._graphs = BucketGraphs(
            description, options, device, partial(SessionRecorder, plain, device), partial(_run_all, plain), tolerance
        )

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        results = self._graphs.run(inputs, outputs)
        if results is None:
            return self._plain.run(inputs, outputs, params, scope)
        if INDEX_FLAGS in results:
            binding.BoundSession.check_later(results.pop(INDEX_FLAGS), self._plain.guards.check, scope)
        return results

    def trim(self) -> None:
        self._graphs.trim()
        self._plain.trim()


class SessionRecorder:
    """A session with `enable_cuda_graph`, and a `gpu_graph_id` for each bucket.

    It is apart from the plain session, whose arena must be free to shrink, and which must serve during a capture.
    ONNX Runtime keeps graphs by thread, so one thread of the recorder's own captures and replays them all.
    """

    records_alone = True

    def __init__(self, plain: OnnxRunner, device: Device) -> None:
        try:
            number = _free_streams.get_nowait()
        except queue.Empty:
            raise MemoryError(f"{binding.GRAPH_STREAMS} ONNX models already have CUDA graphs") from None
        weakref.finalize(self, _free_streams.put, number)
        self._plain, self._device = plain, device
        self._thread = ThreadPoolExecutor(1, "onnx graphs", ignore_other_threads_captures)
        self._graph_ids = 0
        self._runner = OnnxRunner(
            plain.source, device, {**plain.tuning, "enable_cuda_graph": "1"}, binding.session_streams(device)[number]
        )
        self._uncounted = plain.source.size

    def record(self, inputs: Mapping[str, torch.Tensor]) -> Recording:
        bound = _bound(self._runner)
        # A graph writes to fixed addresses, and only a run tells the shapes of its outputs.
        outputs = {name: torch.empty_like(tensor) for name, tensor in _run_all(self._plain, inputs).items()}
        own_names = {INDEX_FLAGS: self._runner.guards.output or INDEX_FLAGS}
        io = bound.bind(inputs, {own_names.get(name, name): tensor for name, tensor in outputs.items()})
        self._graph_ids += 1
        options = run_options()
        options.add_run_config_entry("gpu_graph_id", str(self._graph_ids))
        replay = partial(self._launch, bound.launcher(io, options))
        place = torch.device(str(self._device.torch_device))
        free = free_bytes(place)  # ONNX Runtime does not say what its arena holds
        replay()  # the first call warms up and captures
        size = max(0, free - free_bytes(place)) + sum(tensor.nbytes for tensor in outputs.values())
        size, self._uncounted = size + self._uncounted, 0
        return Recording(replay, outputs, size)

    def _launch(self, launch: Callable[[], None]) -> None:
        try:
            with _bound(self._runner).in_order():
                self._thread.submit(launch).result()
        except errors.RUNTIME_ERRORS as failure:
            if errors.is_over_the_arena(failure) or errors.is_device_full(failure, self._device):
                raise MemoryError("there is no room for it on the device") from None
            raise errors.of_a_run(failure, self._device) from None


def _run_all(runner: OnnxRunner, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    results = runner.fetch(_bound(runner).run, dict(inputs), tuple(runner.signature.outputs), Interrupt())
    return {INDEX_FLAGS if name in runner.flags else name: tensor for name, tensor in results.items()}


def _bound(runner: OnnxRunner) -> binding.BoundSession:
    assert runner.bound is not None
    return runner.bound
