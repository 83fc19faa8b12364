"""The one place where the parts are wired together, started and stopped."""

import asyncio
import logging
import signal
import time

from tensorpier.protocol.errors import OdlaError
from tensorpier_server import example
from tensorpier_server.banner import banner
from tensorpier_server.core import Core
from tensorpier_server.devices.discovery import host_memory, select_device
from tensorpier_server.models.repository import Repository
from tensorpier_server.models.sources import Sources
from tensorpier_server.op_targets import RUNNER_KEY, BuiltinOps
from tensorpier_server.ops.registry import builtin_ops
from tensorpier_server.process_tuning import tune_process
from tensorpier_server.runtime.messages import Setup
from tensorpier_server.runtime.supervisor import Supervisor
from tensorpier_server.settings import Settings
from tensorpier_server.sharing.scheduler import Scheduler

# The end of the drain is kept for replies that are still being written.
_FLUSH_SECONDS = 0.5

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    tune_process()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    device = select_device(settings.device, settings.threads)
    supervisor = Supervisor(Setup(device, settings.max_response))
    scheduler = Scheduler(settings.max_queue, settings.max_queue_bytes, settings.max_run_seconds)
    named = {example.NAME: str(example.PATH), **settings.model} if settings.example else settings.model
    repository = Repository(Sources(settings.models, named), supervisor, settings.device_memory or host_memory())
    core = Core(settings, device, repository, builtin_ops(), scheduler, supervisor)

    async with asyncio.TaskGroup() as tasks:
        supervising = tasks.create_task(supervisor.run(scheduler))
        # The doors are slow to import, so let the worker begin its own imports first.
        await asyncio.sleep(0)
        from tensorpier_server.api.grpc.door import GrpcDoor
        from tensorpier_server.api.http.door import HttpDoor

        http = HttpDoor(core)
        grpc = GrpcDoor(core, http.host)  # a name could resolve differently in gRPC
        loads = asyncio.gather(supervisor.load(RUNNER_KEY, BuiltinOps(), _report_lost_ops), repository.load_all())
        await asyncio.gather(http.open(), grpc.open())

        async def announce() -> None:
            await loads
            core.started = True
            print(banner(core, device, http.address, grpc.address), flush=True)

        starting = tasks.create_task(announce())
        await stop.wait()
        log.info("draining for up to %g s", settings.drain_seconds)
        deadline = time.monotonic() + settings.drain_seconds
        await core.drain(max(settings.drain_seconds - _FLUSH_SECONDS, settings.drain_seconds / 2))
        starting.cancel()
        supervising.cancel()
        left = max(deadline - time.monotonic(), 0.0)
        await asyncio.gather(http.close(left), grpc.close(left))


def _report_lost_ops(error: OdlaError) -> None:
    log.error("the ops could not be restored: %s", error)
