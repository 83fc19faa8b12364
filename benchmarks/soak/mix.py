"""Fifty tenants do all that they can, while the server's processes are killed under them."""

import asyncio
import contextlib
import os
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import psutil

from benchmarks import servers
from benchmarks.measuring import print_header, print_row
from benchmarks.shared_server import key_of
from benchmarks.soak import accounts, frontend_kills, models, resources, stateful_acts, stateful_models  # noqa: F401
from benchmarks.soak.acts import ACTS
from benchmarks.soak.faults import KINDS as FAULT_KINDS
from benchmarks.soak.faults import Faults
from benchmarks.soak.judging import FORBIDDEN, VERDICTS, Judge, NoAnswerError, begin_act
from benchmarks.soak.tenant import MAX_QUEUE, QUOTA_BYTES, Tenant
from tensorpier import Client, OdlaError

_NAMES = [f"tenant{number}" for number in range(50)]
_PROBER = "prober"  # watches the kills of front ends; the others fill their own queues at times
# A brief run should not wait long for what only a lease frees.
_SHORTEST_LEASE_SECONDS, _LONGEST_LEASE_SECONDS = 10, 30
# The Python models and about half of the tables.
_DEVICE_BYTES = 12 * models.TABLE_BYTES
_LONGEST_THOUGHT_SECONDS = 0.4
_FAULT_INTERVAL_SECONDS = 12
# Parts of the run. Faults stop early, because a worker must live long for its leaks to show.
_WARM_UP, _WITH_FAULTS = 0.25, 0.6
# From this length on, too few samples are a failure.
_LONG_RUN_SECONDS = 180
# Leases, held results and idle local connections have all run out by then.
_REST_SECONDS = 60


@contextlib.contextmanager
def _serving(folder, seconds):
    models.write_for_mix(folder / "models")
    stateful_models.write(folder / "models")
    tables = [f'[tenants.admin]\nkey = "{key_of("admin")}"\nadmin = true']
    for number, name in enumerate([*_NAMES, _PROBER]):
        rights = f"weight = {1 + number % 3}\nmemory = {QUOTA_BYTES}\nupload = true"
        tables.append(f'[tenants.{name}]\nkey = "{key_of(name)}"\n{rights}')
    tables.append(f"[model.{stateful_models.DECODER}]\nkv_cache_memory = {stateful_models.KV_CACHE_BYTES}")
    (folder / "server.toml").write_text("\n".join(tables))
    limits = {
        "device-memory": _DEVICE_BYTES,
        "max-queue": MAX_QUEUE,
        "lease-seconds": np.clip(seconds / 2, _SHORTEST_LEASE_SECONDS, _LONGEST_LEASE_SECONDS),
    }
    flags = ["--standby-worker", *(f"--{name}={value}" for name, value in limits.items())]
    with servers.tensorpier("--config", folder / "server.toml", "--models", folder / "models", *flags) as server:
        with Client(f"http://{server.addresses['http']}", key_of("admin")) as pier:
            stateful_models.start_instances(pier)
        asyncio.run(resources.until(lambda: resources.has_standby(server.pid)))
        yield server


async def _act_until(end, tenant, first_kinds):
    """It begins with its part of all the kinds, so that even a brief run tries each."""
    kinds, weights = list(ACTS), np.array([weight for _, weight in ACTS.values()])
    while first_kinds or time.perf_counter() < end:
        await asyncio.sleep(tenant.random.uniform(0, _LONGEST_THOUGHT_SECONDS))
        kind = first_kinds.pop() if first_kinds else kinds[tenant.random.choice(len(kinds), p=weights / weights.sum())]
        act = begin_act()
        try:
            await ACTS[kind][0](tenant, kind)
        except NoAnswerError:
            pass
        except OdlaError as error:
            tenant.judge.failed(kind, error)
        except Exception:
            tenant.judge.note(kind, FORBIDDEN, traceback.format_exc())
        if act.cut_off:
            first_kinds.append(kind)  # it is tried again, or a brief run might never see it go right
            with contextlib.suppress(NoAnswerError):
                await tenant.judge.step(kind, tenant.clear_account())
    await tenant.close()


async def _keep_sampling(server, samples, frontend_count):
    process = psutil.Process(server.pid)
    while True:
        connections = resources.count_sockets(os.getpid())
        samples["server"].append(resources.sample(process, connections=0 if frontend_count else connections))
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            if frontends := resources.frontends(server.pid):
                samples["front ends"].append(resources.sample(*frontends, connections=connections))
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            if worker := resources.device_worker(server.pid):
                samples["worker"].append(resources.sample(worker))
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            if instances := resources.instances(server.pid):
                samples["instances"].append(resources.sample(*instances))
        await asyncio.sleep(1)


async def _load(server, folder, judge, faults, seconds, seed):
    """Returns the samples that are to be judged."""
    random, samples = np.random.default_rng(seed), {"server": [], "worker": [], "front ends": [], "instances": []}
    tenants = [Tenant(name, server, random.spawn(1)[0], judge, faults, folder) for name in _NAMES]
    culprits = [Tenant(name, server, random.spawn(1)[0], judge, faults, folder) for name in _NAMES]
    prober = Tenant(_PROBER, server, random.spawn(1)[0], judge, faults, folder)
    end, kinds = time.perf_counter() + seconds, 2 * list(ACTS)
    sampling = asyncio.create_task(_keep_sampling(server, samples, faults.frontends))
    await asyncio.gather(
        faults.cause(culprits, prober, random, _WITH_FAULTS * seconds, min(_FAULT_INTERVAL_SECONDS, seconds / 5)),
        *(_act_until(end, tenant, kinds[number :: len(tenants)]) for number, tenant in enumerate(tenants)),
    )
    sampling.cancel()
    await asyncio.gather(*(tenant.close() for tenant in [*culprits, prober]))
    return _by_phase(samples["server"], samples["worker"], samples["front ends"], samples["instances"], end)


def _by_phase(server, workers, frontends, instances, end):
    """A death frees the worker's shared memory, so the times with and without faults are not compared."""
    last = [each for each in workers if each.pid == workers[-1].pid]
    phases = {
        "server, with faults": [each for each in server if each.at < min(last[0].at, end)],
        "server, afterwards": [each for each in server if last[0].at <= each.at < end],
        "last worker": [each for each in last if each.at < end],
        "last Python instances": [each for each in instances if last[0].at <= each.at < end],
    }
    if frontends:  # the last of them was killed before the last worker
        phases["last front ends"] = [each for each in frontends if last[0].at <= each.at < end]
    return {whose: own[int(_WARM_UP * len(own)) :] for whose, own in phases.items()}


def _report_requests(judge, faults):
    print_header("Requests", "Kind", *VERDICTS)
    kinds = [*ACTS, *FAULT_KINDS, *(frontend_kills.KINDS if faults.frontends else ())]
    for kind in kinds:
        print_row(kind, *(str(judge.counts[kind][verdict]) for verdict in VERDICTS))
    print_row("all", *(str(sum(judge.counts[kind][verdict] for kind in kinds)) for verdict in VERDICTS))
    return judge.failures + judge.unproven(kinds)


def _report_resources(samples, seconds):
    print_header(
        "Resources under load, after the warm-up (lower quartiles)", "", "First third", "Last third", "Peak", "Level"
    )
    failures = []
    for whose, own in samples.items():
        if len(own) < resources.FEWEST_SAMPLES:
            print_row(whose, "", "", "", "too brief to tell")
            if seconds >= _LONG_RUN_SECONDS:
                failures.append(f"the {whose} was sampled only {len(own)} times")
            continue
        for trend in resources.trends(own):
            name = f"{whose}: {trend.resource}"
            print_row(name, *(f"{figure:.0f}" for figure in trend[1:]), "yes" if trend.level else "NO")
            if not trend.level:
                failures.append(f"{name} grew from {trend.early:.0f} to {trend.late:.0f}")
    return failures


def _at_rest(server, files, processes):
    """Waits for every account to empty, and for the open files and the processes to be no more than at the start."""
    give_up_at = time.perf_counter() + _REST_SECONDS
    while True:
        extra = resources.open_files(server.pid) - files
        left = {
            ", ".join(["open files more than at the start", *extra]): extra.total(),
            "processes more than at the start": max(0, resources.count_processes(server.pid) - processes),
            **accounts.outstanding(server),
        }
        if not any(left.values()) or time.perf_counter() > give_up_at:
            return left
        time.sleep(1)


def _report_server(server, faults, *at_the_start):
    left, metrics = _at_rest(server, *at_the_start), accounts.Metrics(server)

    def runs(model, most_rows):
        return metrics.total("batch_size_bucket", target=model, le=most_rows)

    tracebacks = accounts.tracebacks(server)
    # A figure, and the least and the most that it may be.
    findings = {
        **{f"at rest: {name}": (figure, 0, 0) for name, figure in left.items()},
        "deaths of the worker": (metrics.total("worker_restarts_total"), 1, faults.most_deaths),
        "deaths of front ends": (
            metrics.total("frontend_restarts_total"),
            faults.frontend_kills,
            faults.frontend_kills,
        ),
        "internal errors": (metrics.total("requests_total", status="ODLA_INTERNAL_LOGIC_ERR"), 0, 0),
        "tracebacks in the log": (len(tracebacks), 0, 0),
        "evictions": (metrics.total("evictions_total"), 1, np.inf),
        "runs with more rows than any request": (runs("merged", "+Inf") - runs("merged", "2.0"), 1, np.inf),
        "runs with fewer rows than any request": (runs("sliced", "16.0"), 1, np.inf),
    }
    print_header("The server's own accounts", "", "Found", "Least", "Most")
    failures = []
    for name, (figure, least, most) in findings.items():
        print_row(name, *(f"{round(each, 2):g}" for each in (figure, least, most)))
        if not least <= figure <= most:
            failures.append(f"{name}: {figure:g}")
    return failures + tracebacks


def run(seconds, seed):
    """Returns what went wrong."""
    with tempfile.TemporaryDirectory() as folder, _serving(Path(folder), seconds) as server:
        judge, at_the_start = Judge(), (resources.open_files(server.pid), resources.count_processes(server.pid))
        faults = Faults(server, judge)
        samples = asyncio.run(_load(server, Path(folder), judge, faults, seconds, seed))
        return [
            *_report_requests(judge, faults),
            *_report_resources(samples, seconds),
            *_report_server(server, faults, *at_the_start),
        ]
