"""What the server does, whichever door a request came through."""

import asyncio
import time
from collections.abc import Coroutine, Mapping, Sequence

from typing_extensions import TypedDict

from tensorpier.protocol import __version__
from tensorpier.protocol.documents import ModelMetadata, ServerStatus
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.models.model import Model
from tensorpier_server.models.model_config import PLATFORM
from tensorpier_server.models.repository import Repository
from tensorpier_server.op_targets import OpJobs
from tensorpier_server.ops.registry import OpRegistry
from tensorpier_server.runtime.supervisor import Supervisor
from tensorpier_server.settings import Settings
from tensorpier_server.sharing.scheduler import Scheduler, timed_out
from tensorpier_server.targets import Caller, Device, Job, Result, Tensors, Urgency

_EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
]
_DRAIN_POLL_SECONDS = 0.01
_CUT_SHORT = "the server shut down before this request finished"


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class Core:
    def __init__(
        self,
        settings: Settings,
        device: Device,
        repository: Repository,
        ops: OpRegistry,
        scheduler: Scheduler,
        supervisor: Supervisor,
    ) -> None:
        self.settings = settings
        self.repository = repository
        self.ops = ops
        self.started = False
        self.draining = False
        self._device = device
        self._op_jobs = OpJobs(ops, settings.max_response)
        self._scheduler = scheduler
        self._supervisor = supervisor
        self._accepted = 0
        self._drained: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def why_not_ready(self) -> str:
        """Empty when the server is ready."""
        return self._why_not_serving() or ("" if self.started else "models are still loading")

    def status(self) -> ServerStatus:
        reason = self.why_not_ready()
        return {
            "version": __version__,
            "ready": not reason,
            "reason": reason,
            "device": self._device.name,
            "worker_restarts": self._supervisor.restarts,
            "queued": self._scheduler.queued,
        }

    def server_metadata(self) -> ServerMetadata:
        return {"name": "tensorpier", "version": __version__, "extensions": _EXTENSIONS}

    def require_ready(self) -> None:
        if reason := self.why_not_ready():
            raise Cause.UNAVAILABLE.error(reason)

    def require_model_ready(self, name: str, version: str) -> None:
        self.repository.find(name, version)
        if reason := self._why_not_serving():
            raise Cause.UNAVAILABLE.error(reason)

    def model_metadata(self, name: str, version: str) -> ModelMetadata:
        signature = self.repository.find(name, version).signature
        return {
            "name": name,
            "versions": self.repository.versions(name),
            "platform": PLATFORM,
            "inputs": [spec.metadata() for spec in signature.inputs.values()],
            "outputs": [spec.metadata() for spec in signature.outputs.values()],
        }

    async def load(self, name: str, parameters: Mapping[str, object]) -> None:
        self._require_admin()
        if any(key == "config" or key.startswith("file:") for key in parameters):
            raise Cause.NOT_OFFERED.error("loading with a config or files is not offered; use the model folder")
        await self._await_repository(self.repository.load(name))

    async def unload(self, name: str) -> None:
        self._require_admin()
        await self._await_repository(self.repository.unload(name))

    async def infer(
        self,
        name: str,
        version: str,
        inputs: Sequence[tuple[str, Array]],
        outputs: Sequence[str],
        caller: Caller,
        urgency: Urgency,
    ) -> tuple[Model, Tensors]:
        self._refuse_if_draining()
        try:
            model = self.repository.find(name, version)
        except OdlaError:
            model, urgency = await self._find_once_loaded(name, version, urgency)
        began = time.perf_counter()
        try:
            with model:
                job = model.job(inputs, outputs)
                result = await self._run(job, caller, urgency)
        except BaseException:
            model.counters.failed(time.perf_counter() - began)
            raise
        model.counters.succeeded(job.rows, time.perf_counter() - began, result)
        return model, result.outputs

    async def run_op(
        self,
        name: str,
        inputs: Sequence[Array],
        params: Mapping[str, object],
        struct: bytes | None,
        caller: Caller,
        urgency: Urgency,
    ) -> Tensors:
        self._refuse_if_draining()
        op = self.ops.find(name)
        job = self._op_jobs.job(op, inputs, op.parse_params(params, struct))
        return (await self._run(job, caller, urgency)).outputs

    async def drain(self, seconds: float) -> None:
        """Refuse new work, and give what was accepted this long to finish."""
        self.draining = True
        give_up_at = time.monotonic() + seconds
        while self._accepted and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._scheduler.fail_all(Cause.UNAVAILABLE, _CUT_SHORT)
        self._drained.set_result(None)

    async def _await_repository(self, change: Coroutine[None, None, None]) -> None:
        """Wait as an accepted request does: a drain allows for it, and fails it if time runs out."""
        task = asyncio.create_task(change)
        self._accepted += 1
        try:
            await asyncio.wait([task, self._drained], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._accepted -= 1
            unfinished = task.cancel()
        if unfinished:
            raise Cause.UNAVAILABLE.error(_CUT_SHORT)
        task.result()

    async def _run(self, job: Job, caller: Caller, urgency: Urgency) -> Result:
        self._accepted += 1
        try:
            return await self._scheduler.run(job, caller, urgency)
        finally:
            self._accepted -= 1

    async def _find_once_loaded(self, name: str, version: str, urgency: Urgency) -> tuple[Model, Urgency]:
        began = time.monotonic()
        try:
            await self._await_repository(asyncio.wait_for(self.repository.loaded(name), urgency.timeout))
        except TimeoutError:
            raise timed_out(urgency.timeout or 0.0) from None
        if urgency.timeout is not None:
            urgency = urgency._replace(timeout=max(0.0, urgency.timeout - (time.monotonic() - began)))
        return self.repository.find(name, version), urgency

    def _why_not_serving(self) -> str:
        if self.draining:
            return "the server is shutting down"
        return "" if self._supervisor.ready else "the worker is starting"

    def _refuse_if_draining(self) -> None:
        if self.draining:
            raise Cause.UNAVAILABLE.error("the server is shutting down")

    def _require_admin(self) -> None:
        self._refuse_if_draining()
        if not self.settings.on_loopback:
            raise Cause.NOT_PERMITTED.error("anonymous callers may load and unload only on a loopback server")
