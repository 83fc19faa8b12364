"""Stops a worker whose runs take memory that no allocator's limit covers, before the host runs out."""

import asyncio

from tensorpier_server.common.process_memory import BUSY_SLACK_BYTES, private_bytes
from tensorpier_server.devices.discovery import host_memory
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.exits import ExitReason
from tensorpier_server.spec.device import Device

POLL_SECONDS = 0.025
# Above the allocators' limits, which cost no restart and so should be met first.
_MARGIN_BYTES = 128 * 1024 * 1024
_MOST_OF_HOST = 0.9


async def watch_memory(worker: WorkerProcess, device: Device) -> None:
    ceiling = int(_MOST_OF_HOST * host_memory())
    # On an accelerator, run_memory is not the host's.
    run_memory = ceiling if device.is_accelerator else device.run_memory
    # By lane and serial number: what the worker held before the run, and how many runs it had finished.
    before_run: dict[tuple[int, int], tuple[int, int]] = {}
    held, was_loading = private_bytes(worker.pid), True
    while not worker.exited.done():
        await asyncio.sleep(POLL_SECONDS)
        earlier, held = held, private_bytes(worker.pid)
        runs = [(number, lane.serial) for number, lane in enumerate(worker.lanes) if lane.busy]
        finished = sum(lane.serial for lane in worker.lanes)
        # What a load takes cannot be told from what a run does.
        loading, was_loading = was_loading or worker.loading, worker.loading
        before_run = {run: (held, finished) if loading else before_run.get(run, (earlier, finished)) for run in runs}
        baseline, finished_before = min(before_run.values(), default=(held, finished))
        # Runs in the other lane take their part, and leave working memory behind.
        others = run_memory + BUSY_SLACK_BYTES if len(runs) > 1 or finished > finished_before else 0
        # A worker may hold its own copy of each, and a second while it keeps one.
        copies = sum(2 * worker.lanes[number].tensor_bytes for number, _ in runs)
        if held - baseline > run_memory + others + copies + _MARGIN_BYTES:
            worker.kill(ExitReason.OUT_OF_MEMORY, f"the run took more than {run_memory} bytes (run_memory)")
        elif held > ceiling:
            worker.kill(ExitReason.CRASHED, f"it held {held} bytes, nearly all of the host's memory")
        for lane in worker.lanes:
            lane.release_results()
