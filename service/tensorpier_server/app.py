"""The one place where the parts are wired together, started and stopped."""

import asyncio
import logging
import signal
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorpier.protocol import __version__
from tensorpier_server.api.banner import banner
from tensorpier_server.api.ports import Ports
from tensorpier_server.api.processes.frontend_link import Services
from tensorpier_server.api.processes.messages import Config
from tensorpier_server.api.processes.pool import FrontEndPool, count_frontends, tally_file_for
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.tls import Tls, read_certificates
from tensorpier_server.common import logs
from tensorpier_server.common.garbage_collection import tune_collector
from tensorpier_server.common.process_tuning import tune_process
from tensorpier_server.common.running_time import running_time
from tensorpier_server.devices.discovery import host_device, host_memory, select_devices
from tensorpier_server.devices.model_cache import model_cache
from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.computations.building import Builder
from tensorpier_server.engine.computations.created import CreatedComputations
from tensorpier_server.engine.computations.served import ServedComputations
from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.model_calls import ModelCalls
from tensorpier_server.engine.submitter import JobSubmitter
from tensorpier_server.executor.isolated_loader import IsolatedLoader
from tensorpier_server.executor.resident_tensors import ResidentTensors
from tensorpier_server.executor.workers import Workers
from tensorpier_server.ipc.arena import Arena, create_file
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.ops.kernels.cache import KernelCache, default_folder
from tensorpier_server.ops.kernels.levels import best_level
from tensorpier_server.ops.precompile import usable_cache
from tensorpier_server.registry.catalogue import Catalogue
from tensorpier_server.registry.model_control import ModelControl
from tensorpier_server.registry.ops.builtin import OpLoadContext
from tensorpier_server.registry.ops.catalogue import OpCatalogue, OpWorker
from tensorpier_server.registry.ops.compiling import Compiler
from tensorpier_server.registry.repository import Repository
from tensorpier_server.registry.snapshots import Snapshots
from tensorpier_server.registry.sources import Sources
from tensorpier_server.registry.uploads import Uploads
from tensorpier_server.registry.version import Host, ModelLoadContext
from tensorpier_server.reloading import Reloader, bytes_in_flight_of, limits_in, model_tables_in
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.settings import Settings, load_settings, misspelled_variables
from tensorpier_server.spec.device import Device
from tensorpier_server.store.state_dir import StateDir, open_state_dir
from tensorpier_server.telemetry.monitor import Monitor
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.telemetry.traces import exporter_from_environment
from tensorpier_server.telemetry.usage import UsageKeeper
from tensorpier_server.tenants.config import withhold
from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.registry import TenantRegistry
from tensorpier_server.tenants.tally import Tallies, TallyFile

if TYPE_CHECKING:
    from tensorpier_server.api.frontend import FrontEnd

# The end of the drain is kept for replies that are still being written.
_FLUSH_SECONDS = 0.5
_EXPIRIES_PER_LEASE = 10
_LONGEST_EXPIRY_SECONDS = 2.0

log = logging.getLogger(__name__)


class _Server(NamedTuple):
    state: ServerState
    engine: Engine
    admin: Admin
    regions: Regions
    reloader: Reloader
    control: ModelControl
    store: StateDir
    arena: Arena
    tallies: TallyFile | None  # if the front ends have processes of their own


async def serve(flags: Mapping[str, Any]) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    tune_process()
    running_time.keep_ticking()
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    settings = load_settings(flags)
    if settings.log_format == "json":
        logs.switch_to_json()
    logging.getLogger("tensorpier_server").setLevel(settings.log_level.upper())
    withhold(settings.key_variables)
    for variable, meant in misspelled_variables().items():
        log.warning("the variable %s is no setting, and is ignored; did you mean %s?", variable, meant)
    if settings.portable_kernels and (level := best_level()):
        log.info("using the kernels for %s", level.name)
        level.adopt()
    with (
        open_state_dir(settings) as store,
        usable_cache(settings.kernel_cache) as kernels,
        model_cache(settings.kernel_cache or default_folder()) as compiled_models,
    ):
        server = _wire(flags, settings, store, kernels, compiled_models)
        loop.add_signal_handler(signal.SIGHUP, server.reloader.reload_soon)
        await _serve_until(stop, server)


async def _serve_until(stop: asyncio.Event, server: _Server) -> None:
    state, admin, reloader = server.state, server.admin, server.reloader
    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(state.workers.run())]
        await asyncio.sleep(0)  # the front ends are slow to import, so let the worker begin its own imports first
        ports = Ports.bind(state.settings)
        http, grpc = ports.addresses()
        frontends = _frontends_of(server, ports)
        restored_usage = state.usage_keeper.restored
        repository, uploads = state.models.repository, state.models.uploads
        loads = asyncio.gather(state.ops.load_user_ops(), server.control.start(), *uploads.restore(state.tenants))
        await frontends.open()
        tune_collector()

        async def announce() -> None:
            await loads
            background.append(tasks.create_task(server.control.follow()))
            await state.workers.wait_until_ready()
            admin.started = True
            text = banner(state, http, grpc, server.store.path, restored_usage)
            if logs.is_json():
                log.info("%s", text, extra={"fields": {"http": http, "grpc": grpc}})
            else:
                print(text, flush=True)
            await state.ops.compile_missing()

        chores = (
            announce(),
            _expire_leases(reloader),
            state.usage_keeper.save_for_ever(),
            repository.retry_failed_for_ever(),
        )
        background += map(tasks.create_task, chores)
        await stop.wait()
        admin.leaving = True
        await asyncio.sleep(state.settings.drain_delay_seconds)
        seconds = state.settings.drain_seconds
        log.info("draining for up to %g s", seconds)
        deadline = time.monotonic() + seconds
        await admin.drain(max(seconds - _FLUSH_SECONDS, seconds / 2))
        for task in background:
            task.cancel()
        left = max(deadline - time.monotonic(), 0.0)
        await asyncio.gather(frontends.close(left), state.usage_keeper.save(), state.scheduler.stop_instances())
        if state.traces is not None:
            await state.traces.close()
        await state.usage_keeper.save()  # for the requests that the close has ended


def _frontends_of(server: _Server, ports: Ports) -> "FrontEnd | FrontEndPool":
    state, engine, admin, regions, reloader, _, _, arena, tallies = server
    if tallies is None:
        from tensorpier_server.api.frontend import FrontEnd

        return FrontEnd(engine, admin, regions, ports, reloader.tls)

    def config() -> Config:
        numbers = {tenant.name: tenant.number for tenant in state.tenants}
        pem = reloader.tls.current.pem if reloader.tls else None
        return Config(state.settings, numbers, state.in_flight.limit, pem, engine.is_traced)

    services = Services(engine, admin, regions, state.tenants, engine.recorder, arena)
    reloader.frontends = FrontEndPool(services, ports, tallies, config, state.frontend_pids)
    return reloader.frontends


def _wire(
    flags: Mapping[str, Any], settings: Settings, store: StateDir, kernels: KernelCache, cache: Path | None
) -> _Server:
    certificates, traces = read_certificates(settings), exporter_from_environment()
    devices = select_devices(settings.device, settings.threads, settings.run_memory)
    host = host_device(settings.threads, settings.run_memory)
    host, *devices = (device._replace(exact_fp32=settings.exact_fp32, cache=cache) for device in (host, *devices))
    arena = Arena(create_file(), pinned=any(device.pins_memory for device in devices))
    own_host = any(device.on_torch for device in devices)
    monitor = Monitor(own_host)
    scheduler = Scheduler(limits_in(settings), time.perf_counter, monitor, arena, len(devices), own_host)
    drain = DrainTracker()
    workers = Workers(devices, host, settings, arena, scheduler.device_schedulers, drain.fail_waits)
    tried_on = [host, *{device.kind: device for device in devices if device.is_accelerator}.values()]
    upload_loader = IsolatedLoader(
        [Setup(device, settings.max_response) for device in tried_on], settings.max_run_seconds
    )
    plugin_loader = IsolatedLoader([Setup(host, settings.max_response, runs_models=False)], settings.max_run_seconds)
    load_context = ModelLoadContext(
        workers.devices,
        workers.device_budgets,
        scheduler,
        settings.max_response,
        lambda: scheduler.limits.max_run_seconds,
        workers.host_fallback,
        Host(host, workers.host_budgets, arena, devices),
    )
    op_context = OpLoadContext(
        workers.host,
        workers.devices,
        workers.all_on_torch,
        Compiler(kernels),
        settings.max_response,
        kernels.folder,
        workers.host_fallback,
    )

    def start_op_worker(label: str) -> OpWorker:
        pool = scheduler.pool_for_op()
        return OpWorker(workers.start_for_op(label, pool.members[0]), pool)

    ops = OpCatalogue(op_context, plugin_loader, settings.user_op, start_op_worker)
    residents = ResidentTensors(arena, workers.device_contexts, settings.lease_seconds)
    submitter = JobSubmitter(residents, workers, scheduler, drain)
    builder = Builder(submitter, ops, load_context)
    computations = CreatedComputations(builder)
    folders = store.snapshot_folders()
    sources, snapshots = Sources(settings.models, model_tables_in(settings), folders[0]), Snapshots(folders)
    repository = Repository(sources, load_context, ServedComputations(builder).version, snapshots, store.database)
    uploads = Uploads(load_context, upload_loader, _describe_trials(tried_on), store, settings.lease_seconds)
    models = Catalogue(repository, uploads, computations.entry)
    frontends = count_frontends(settings.frontends, usable_cores(), host_memory())
    tallies = tally_file_for(frontends) if frontends > 1 else None
    tenants, in_flight = TenantRegistry(), BytesInFlight(bytes_in_flight_of(settings), Tallies(tallies))
    tenants.configure(settings)
    usage = UsageKeeper(store.database, tenants, monitor.usage)
    usage.follow_tenants()
    state = ServerState(
        settings, tenants, in_flight, models, ops, residents, workers, scheduler, monitor, usage, traces, frontends
    )
    regions = Regions(settings.system_shared_memory)
    logging.getLogger("tensorpier_server").addHandler(monitor.faults)

    async def expire() -> None:
        await residents.expire(scheduler.has_frozen_worker())
        regions.expire()
        await uploads.expire()
        await computations.expire()

    tls = Tls(certificates) if certificates else None
    engine, control = Engine(state, submitter, computations), ModelControl(repository, settings)
    reloader = Reloader(flags, state, regions, upload_loader, control, sources, tls, expire)
    scheduler.models = ModelCalls(engine, models)
    return _Server(state, engine, Admin(state, submitter), regions, reloader, control, store, arena, tallies)


def _describe_trials(devices: Iterable[Device]) -> str:
    """What an upload's trial depends on. ONNX Runtime's package has a name for each kind of device."""
    packages = {each.name for entry in sys.path for each in Path(entry).glob("onnxruntime*.dist-info")}
    return " ".join([__version__, *sorted(packages), *(device.kind for device in devices)])


async def _expire_leases(reloader: Reloader) -> None:
    while True:
        await asyncio.sleep(min(reloader.state.settings.lease_seconds / _EXPIRIES_PER_LEASE, _LONGEST_EXPIRY_SECONDS))
        await reloader.expire()
