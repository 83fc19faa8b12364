"""Feeds one instance of a Python model, passes on its responses, and carries its requests over its death."""

import asyncio
import itertools
import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.running_time import running_time
from tensorpier_server.executor.instance_process import InstanceProcess, error_of
from tensorpier_server.ipc import instance_messages as messages
from tensorpier_server.ipc.exits import ExitReason, WorkerExit
from tensorpier_server.ipc.instance_messages import Executed, Respond
from tensorpier_server.ipc.strings import finish
from tensorpier_server.scheduler import faults, results
from tensorpier_server.scheduler.device_scheduler import DeviceScheduler
from tensorpier_server.scheduler.instances.calls import CallContext, Calls
from tensorpier_server.scheduler.instances.conversions import as_listed, messages_for
from tensorpier_server.scheduler.instances.owners import SERVER, Callers
from tensorpier_server.scheduler.instances.runs import OpenRequest, Run
from tensorpier_server.scheduler.requests import Batch, Entry, Request
from tensorpier_server.spec.jobs import Target, Timing
from tensorpier_server.tenants.tenant import Tenant

if TYPE_CHECKING:
    from tensorpier_server.scheduler.instances.pool import InstancePool

# A model that answers from threads of its own has at most this many requests of one tenant at once.
MAX_OPEN = 256
_WATCH_SECONDS = 0.05
# For this long in all, a reader that is behind may keep other requests waiting. Then its responses pile up instead.
_STALL_SECONDS = 0.25
# A run that nobody wants, while others wait, is killed after this long and twice the time that a restart takes.
_UNWANTED_SECONDS = 2.0

log = logging.getLogger(__name__)


class InstanceScheduler:
    """One process's batches in flight, of which the oldest is running, and its requests that are still open."""

    def __init__(
        self, pool: "InstancePool", number: int, process: InstanceProcess, device: DeviceScheduler | None
    ) -> None:
        self.number = number
        self.device = device
        self.is_serving = self.has_had_work = False
        self.runs: deque[Run] = deque()
        self.open: dict[int, OpenRequest] = {}
        self.calls = Calls(process, pool.context.models, pool.context.clock)
        self._pool = pool
        self._context = pool.context
        self._clock = pool.context.clock
        self._process = process
        self._ids = itertools.count()
        self._by_entry: dict[Entry, OpenRequest] = {}  # those that are not settled
        self._held: Counter[Tenant] = Counter()  # how many of those each has
        self._callers = Callers()
        self._seconds_to_load = 0.0
        self._watched_at: float | None = None  # while the watchdog runs

    def has_room_for(self, request: Request) -> bool:
        """The open requests of a sequence may be waiting for its next one, so that has more room."""
        return self._held[request.caller.tenant] < MAX_OPEN * (1 + _continues(request))

    def in_turn(self, waiting: Iterable[Entry]) -> Entry | None:
        """The first that may start here, of entries in their fair order."""
        own = (entry for entry in waiting if entry.device_index in (None, self.number))
        fitting = (entry for entry in own if self.has_room_for(entry.item))
        first = next(fitting, None)
        if first is None or not self._pool.serves_one_tenant_at_a_time:
            return first
        holders = {each.entry.item.caller.tenant for each in self.open.values()}
        if holders <= {first.item.caller.tenant}:
            return first
        # It is another tenant's turn, so the holder may start only what its open requests could be waiting for.
        needed = (entry for entry in fitting if _continues(entry.item) or isinstance(entry.item.context, CallContext))
        return next((entry for entry in needed if holders == {entry.item.caller.tenant}), None)

    def has_in_flight(self, target: Target) -> bool:
        return bool(self.runs or self._by_entry)

    def unbilled(self) -> Iterator[tuple[Request, float]]:
        """Each request that it holds, with the device time that it has had in a run that has yet to return."""
        for each in self._by_entry.values():
            yield each.entry.item, each.run.device_seconds * each.share if each.run.timing is None else 0.0

    def holds(self, entry: Entry) -> bool:
        """Whether the entry is in a batch that has yet to return."""
        return any(entry in run.entries for run in self.runs)

    # What its group calls

    def oldest_run(self) -> object:
        return self.runs[0] if self.runs else next((each.run for each in self._by_entry.values()), None)

    def ready(self, seconds_to_load: float) -> None:
        self.is_serving, self._seconds_to_load = True, seconds_to_load
        self._pool.dispatch()

    def receive(self, message: Any) -> None:
        if isinstance(message, Executed):
            self._finish(message)
        elif isinstance(message, Respond):
            self._receive_response(message)
        elif isinstance(message, (messages.Call, messages.IsReady)):
            self._call(message)
        elif isinstance(message, messages.Next):
            self.calls.next(message.call)
        elif isinstance(message, messages.Drop):
            self.calls.drop(message.call)
        else:
            log.log(message.level, "%s: %s", self._pool.group.label, message.text)

    def lost(self, death: WorkerExit) -> None:
        """Requeue what it held, all but a culprit and those that cannot start again."""
        self.is_serving, now, runs = False, self._clock(), list(self.runs)
        self.runs.clear()
        self.calls.close()
        unstarted = [run for at, run in enumerate(runs) if at or not run.was_sent]
        running: dict[Run, list[Entry]] = {}
        for each in self._by_entry.values():
            if each.run not in unstarted and each.id in self.open:
                running.setdefault(each.run, []).append(each.entry)
        batches = [
            Batch(entries, 0, 0.0, run.started, None, True, 0.0, run.overdue_at) for run, entries in running.items()
        ]
        culprits = faults.attribute(batches, death, now, self._context.limits.max_run_seconds)
        is_lone_crash = death.reason is ExitReason.CRASHED and sum(map(len, running.values())) == 1
        for entry in itertools.chain(*running.values()):
            request, entry.group = entry.item, None
            if request in culprits:
                request.clear_suspicion()
                self._context.count_offence(request, proven=True)
            elif faults.fail_unless_it_may_rerun(request, death) and is_lone_crash:
                self._context.count_offence(request, proven=False)
        for run in runs:
            run.resumptions.clear()
            run.timing = Timing(0.0, 0.0, 0.0)
            run.end_turn()
            if not run.was_sent:
                self._pool.queue.settle(run.entries[0], 0.0, run.entries[0].item.must_run)
        for each in list(self._by_entry.values()):
            if (step := each.entry.item.job.sequence) is not None:
                if step.start and each.run in runs:
                    step.slot.process = None
                else:
                    step.slot.is_lost = True
            if each.entry.item in culprits and self.device is not None:
                self._bill(each.entry.item, each.run.device_seconds * each.share)
            self._settle(each, max(0.0, now - each.run.started) * each.share * (each.run not in unstarted))
        self.open.clear()
        self._pool.remove(self)

    # Starting batches

    def start(self, first: Entry) -> None:
        """Its companions are chosen once it has the device's turn, when more of them have arrived."""
        self._pool.queue.take(first, first.item.predict())
        self.runs.append(run := Run([first], 0, first.charged, self._clock(), None, False, device=self.device))
        run.take_turn(partial(self._send, run))
        if self._watched_at is None:
            self._watched_at = running_time()
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)

    def _send(self, run: Run) -> None:
        first, entries, requests = run.entries[0], [], list[messages.Request]()
        members = [first, *self._pool.companions(first, self)] if first.item.must_run else [first]
        if len(members) > 1 and first.item.job.sequence is not None:
            members.sort(key=lambda entry: entry.item.job.sequence.slot.position if entry.item.job.sequence else 0)
        for entry in members:
            try:
                if entry.item.must_run:
                    requests += messages_for(entry.item, self._ids, self._process, run, len(requests))
                    entries.append((requests[-1].id, entry))
                    continue
            except Exception as failure:
                entry.item.fail(to_client_error(failure))
                entry.item.clear_suspicion()
            self._pool.queue.settle(entry, 0.0)
        if not entries:
            self.runs.remove(run)
            asyncio.get_running_loop().call_soon(self._pool.dispatch)
            run.end_turn()
            return
        self._process.send(messages.Execute(requests, self._process.take_released()))
        run.entries, run.started = [entry for _, entry in entries], self._clock()
        run.size = sum([entry.item.job.size for entry in run.entries])
        if len(entries) > 1:
            run.predicted = first.item.costs.predict(run.size)
        for number, entry in entries:
            entry.item.started_at = run.started
            opened = OpenRequest(number, entry, run, entry.item.job.size / run.size)
            self.open[number] = self._by_entry[entry] = opened
            self._held[entry.item.caller.tenant] += 1
            self._callers.note(number, entry.item.caller)
            self._note_progress(opened)
            if entry.item.reply.done():  # a suspect, which runs though its caller has left
                self.abandon(entry)
        self.has_had_work = True

    def _call(self, message: messages.Call | messages.IsReady) -> None:
        running = self.runs[0] if self.runs else None
        owners, caller, is_anonymous = self._callers.owners(message.on_behalf_of, self.open, running)
        run = running if any(each.run is running for each in owners) else None
        if isinstance(message, messages.IsReady):  # it runs nothing, so it need not be any tenant's
            self.calls.start(message, owners if caller else [], caller or SERVER, run)
            return
        self._pool.has_called = True
        if is_anonymous or (caller is None and len({each.run for each in owners}) > 1):
            self._pool.serves_one_tenant_at_a_time = True
        if caller is None:
            for each in owners:
                each.run.must_split = True
        self.calls.start(message, owners, caller, run)

    def _note_progress(self, opened: OpenRequest) -> None:
        """A model may answer a whole sequence through one request's sender, so its requests are timed together."""
        step, alike = opened.entry.item.job.sequence, [opened]
        if step is not None and step.overlap is not None:
            alike += [
                each
                for each in self.open.values()
                if (other := each.entry.item.job.sequence) and other.slot is step.slot
            ]
        for each in alike:
            each.quiet_seconds = each.run.own_seconds = 0.0

    # Responses

    def _receive_response(self, message: Respond) -> None:
        """One that came through a response sender, during its run or after it."""
        if (opened := self._deliver(message)) is None:
            return
        request, run = opened.entry.item, opened.run
        if message.final:
            request.run_seconds = self._clock() - run.started
            request.timing = Timing(0.0, request.run_seconds, 0.0)
            if run.timing is None:
                request.device_seconds += run.device_seconds * opened.share
            self._close(opened)
        elif message.waits:
            self._stall(opened, message.on_own_thread)

    def _deliver(self, message: Respond) -> OpenRequest | None:
        arrays, unread = self._process.unpack(message.outputs)
        if (opened := self.open.get(message.request)) is None:
            return None
        request = opened.entry.item
        self._note_progress(opened)
        if message.final and (step := request.job.sequence) and step.overlap and not request.reply.done():
            step.overlap.on_answered()
        try:
            if request.reply.done():
                pass
            elif opened.must_rerun:
                if not message.final:  # its responses might never end
                    self._process.tell(messages.Cancel(opened.id))
            elif message.failure is not None:
                request.fail(error_of(message.failure))
            elif message.final:
                request.unread += tuple(unread)
                request.succeed(as_listed(dict(arrays), request))
            else:
                for steps in unread:
                    finish(steps)
                if (behind := results.send_partial(request, as_listed(dict(arrays), request))) is not None:
                    opened.reader = asyncio.ensure_future(behind)
        except Exception as failure:
            request.fail(to_client_error(failure))
        return opened

    def _stall(self, opened: OpenRequest, on_own_thread: bool) -> None:
        opened.on_own_thread = on_own_thread
        reader, is_excused = (
            opened.reader,
            self._stalls_others(opened) and opened.stalled_others_seconds > _STALL_SECONDS,
        )
        if reader is None or reader.done() or is_excused or opened.is_stalled or opened.is_cancelled:
            self._process.tell(messages.Proceed(opened.id))
            return
        opened.is_stalled = True
        opened.run.suspend()
        reader.add_done_callback(lambda _: self._proceed(opened))

    def _stalls_others(self, opened: OpenRequest) -> bool:
        """Whether others could be served only once its sender goes on."""
        pool = self._pool
        if not opened.on_own_thread or opened.run.timing is None or pool.is_paused:
            return True
        if opened.holds_up is not None and opened.holds_up.entry in self._by_entry:
            return True
        return pool.serves_one_tenant_at_a_time and pool.has_waiting_for(self)

    def _proceed(self, opened: OpenRequest) -> None:
        if opened.is_stalled:
            opened.is_stalled = False
            opened.run.resume(partial(self._process.tell, messages.Proceed(opened.id)))

    def _finish(self, executed: Executed) -> None:
        run, now = self.runs.popleft(), self._clock()
        if self.runs:
            self.runs[0].started = now
        run.timing, run.in_use = Timing(*executed.timing), []
        seconds, first = sum(executed.timing), run.entries[0].item
        members = [self._by_entry[entry] for entry in run.entries]
        for entry in run.entries:
            entry.item.timing, entry.item.run_seconds = run.timing, seconds
        for response in executed.responses:
            self._deliver(response)
            self.open.pop(response.request, None)
        if executed.raised is not None:
            self._fail(run, members, error_of(executed.raised, f"{first.job.target.label} failed: "))
        if self.open or self._pool.queue or self.device is not None or not first.reply.done() or len(members) > 1:
            self._account(run, members, seconds, executed.raised is None)
        else:  # no turn depends on it, so a lone caller's response need not wait for it
            asyncio.get_running_loop().call_soon(self._account, run, members, seconds, executed.raised is None)

    def _account(self, run: Run, members: list[OpenRequest], seconds: float, has_returned: bool) -> None:
        assert run.timing is not None
        if has_returned and not run.must_split:
            first, alone = run.entries[0].item, len(run.entries) == 1
            rows = sum([entry.item.job.rows for entry in run.entries])
            first.costs.learn(run.size, seconds, first.principal if alone else None)
            self._context.meter.ran(first.caller, first.job.target, rows)
            if (observer := first.job.target.observer) is not None:
                observer.ran(rows, run.timing)
        for opened in members:
            if opened.id not in self.open or opened.is_cancelled:
                self._conclude(opened, seconds * opened.share)
            else:
                self._pool.queue.raise_charge(opened.entry, seconds * opened.share)
                if (step := opened.entry.item.job.sequence) and step.overlap and not opened.entry.item.reply.done():
                    step.overlap.on_returned()
        self._pool.dispatch()  # before the turn ends, so that a tenant with more to run does not seem to have left
        if self.device is not None:
            run.end_turn()
            for opened in members:
                opened.entry.item.device_seconds += run.device_seconds * opened.share
                self._bill(opened.entry.item, run.device_seconds * opened.share)

    def _fail(self, run: Run, members: list[OpenRequest], error: OdlaError) -> None:
        """`execute` has raised. The members of a batch of several are run again, each alone."""
        of_one_tenant = len({entry.item.caller.tenant for entry in run.entries}) == 1
        for opened in members:
            request = opened.entry.item
            self.open.pop(opened.id, None)
            if len(members) == 1:
                if request.was_in_failed_batch and not request.reply.done():
                    self._context.spoiled_a_batch(request)
                request.fail(error)
            elif request.runs_once:
                why = f"in a batch with this request, which is not rerun{f': {error}' * of_one_tenant}"
                # A sequence goes on, as the process still has its state.
                cause = Cause.WORKER_LOST if request.job.sequence is None else Cause.LIBRARY_FAILED
                request.fail(cause.error(f"{request.job.target.label} raised an exception {why}"))
            else:
                request.was_in_failed_batch = not run.must_split

    def _close(self, opened: OpenRequest) -> None:
        del self.open[opened.id]
        self._proceed(opened)
        if opened.run.timing is not None:
            if opened.entry in self._by_entry:
                self._conclude(opened, opened.entry.charged)
            self._pool.dispatch()

    def _conclude(self, opened: OpenRequest, seconds: float) -> None:
        """The instance has survived it. If it is still unanswered, it runs again, alone."""
        opened.entry.item.clear_suspicion()
        opened.entry.group = None
        self._settle(opened, seconds)

    def _settle(self, opened: OpenRequest, seconds: float) -> None:
        del self._by_entry[opened.entry]
        self._held[tenant := opened.entry.item.caller.tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        self._pool.queue.settle(opened.entry, seconds, opened.entry.item.must_run, seconds / opened.share)

    def _bill(self, request: Request, seconds: float) -> None:
        request.caller.tenant.device_seconds += seconds
        self._context.meter.charged(request.caller, request.job.target, seconds, request.started_at)

    # Stopping them

    def abandon(self, entry: Entry) -> None:
        """The model sees it as cancelled. It stays open meanwhile, so that the model's calls for it are refused."""
        if (opened := self._by_entry.get(entry)) is None or opened.id not in self.open:
            return
        opened.is_cancelled = True
        self._process.tell(messages.Cancel(opened.id))
        self._proceed(opened)
        self.calls.cancel_unwanted()
        if opened.run.timing is not None:
            self._conclude(opened, entry.charged)
            self._pool.dispatch()

    def _watch(self) -> None:
        assert self._watched_at is not None
        if not self.runs and not self.open:
            self._watched_at = None
            return
        asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)
        elapsed, self._watched_at = running_time() - self._watched_at, running_time()
        limit = self._context.limits.max_run_seconds
        others_wait = len(self._by_entry) > 1 or self._pool.has_waiting_for(self) or self._pool.is_paused
        if self.runs and self.runs[0].was_sent:
            self._watch_run(self.runs[0], elapsed, limit)
        called_for = {each for call in self.calls.by_number.values() if call.asked_at for each in call.owners}
        quiet = next(filter(_is_quiet, self._by_entry.values()), None)
        for opened in list(self.open.values()):
            if opened.is_stalled:
                opened.holds_up = quiet or opened.holds_up
                if others_wait and self._stalls_others(opened):
                    opened.stalled_others_seconds += elapsed
                    if opened.stalled_others_seconds > _STALL_SECONDS:
                        self._proceed(opened)
            elif opened.run.timing is not None and opened not in called_for:
                opened.quiet_seconds += elapsed
                if opened.quiet_seconds > limit:
                    self._give_up_on(opened, limit)

    def _watch_run(self, run: Run, elapsed: float, limit: float) -> None:
        if run.waits or run.resumptions:
            self._pool.break_cycle(self)
            return
        run.own_seconds += min(elapsed, self._clock() - run.started)
        if all(entry.item.reply.done() for entry in run.entries):
            run.unwanted_seconds += elapsed
        first = run.entries[0].item
        if run.own_seconds > limit and run.overdue_at is None:
            run.overdue_at = self._clock()
            faults.log_hang(first, limit)
            self._process.kill(ExitReason.HUNG, "a run would not end")
            return
        # Not where a restart would cost others their sequences or their responses.
        is_harmless = first.job.sequence is None and all(each.run in self.runs for each in self._by_entry.values())
        patience = max(_UNWANTED_SECONDS + 2 * self._seconds_to_load, 3 * run.predicted)
        has_next = len(self.runs) > 1 or self._pool.has_waiting_for(self)
        if run.unwanted_seconds > patience and has_next and is_harmless:
            for entry in run.entries:
                entry.item.clear_suspicion()
            # Not for callers without a key, where the innocent may share a name with the one that hangs.
            if len(run.entries) == 1 and first.caller.tenant.keyed:
                self._context.count_offence(first, proven=False)
            run.unwanted_seconds = 0.0
            self._process.kill(ExitReason.HUNG, "a run that nobody wanted would not end")

    def _give_up_on(self, opened: OpenRequest, limit: float) -> None:
        request = opened.entry.item
        label = request.job.target.label
        if not opened.must_rerun:
            request.fail(Cause.TIMEOUT.error(f"{label} sent no response for {limit:g} seconds (max_run_seconds)"))
        self._process.tell(messages.Cancel(opened.id))
        self._close(opened)


def _continues(request: Request) -> bool:
    return request.job.sequence is not None and not request.job.sequence.start


def _is_quiet(opened: OpenRequest) -> bool:
    seconds = opened.run.own_seconds if opened.run.timing is None else opened.quiet_seconds
    return seconds > _STALL_SECONDS and not opened.is_stalled
