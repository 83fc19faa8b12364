"""Which way a call's tensors travel: inside its message, in shared memory, or in chunks."""

from typing import Any

from tensorpier._calls import Dialect, NoReplyError, UnreachableError
from tensorpier._local.pool import LocalPool
from tensorpier._plans import Pause, Plan, Send
from tensorpier._resending import ResendPolicy
from tensorpier._results import Outputs
from tensorpier._retries import Attempts
from tensorpier._work import Work
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import MAX_INLINE_BYTES, byte_size

LARGE_BYTES = 256 * 1024
_TARGETS_REMEMBERED = 1024
# After these errors on the local socket, nothing has run and the call takes the network.
# Behind a gateway, the network may by now lead to another server or add another key.
_FOR_THE_NETWORK_TO_SAY = (Cause.UNAUTHENTICATED, Cause.STALE_HANDLE)


class Routes:
    """Chooses each call's way by its size, and remembers the targets whose results are large."""

    def __init__(self, dialect: Dialect, shared_memory: bool) -> None:
        self.local = LocalPool(dialect, shared_memory)
        self.resending = ResendPolicy(dialect)
        self._dialect = dialect
        self._large_replies: dict[tuple[str, str], int] = {}  # by target, if its last small call had one

    def expected_size(self, work: Work) -> int:
        """The bytes of the call or of its likely reply, whichever is more."""
        remembered = self._large_replies.get(work[:2], 0) if self._large_replies and not work.keep else 0
        return max(work.size, work.reply_size, remembered)

    def carry(self, work: Work, attempts: Attempts) -> Plan[Outputs[Any]]:
        attempts.at_most_once = work.in_sequence
        try:
            send = self._send if self.resending.is_safe(work) else self._send_what_may_write
            outputs = yield from send(work, attempts)
        except OdlaError as error:
            if error.cause is Cause.STALE_HANDLE or isinstance(error, UnreachableError):
                self.local.disconnect()
            raise
        self.note(work, outputs)
        return outputs

    def carry_again(self, work: Work, lost: OdlaError, attempts: Attempts) -> Plan[Outputs[Any]]:
        """`carry` for a call that has already gone out once, and got no reply."""
        if not self.resending.is_safe(work):
            yield from self.resending.require_safe(work, lost, attempts)
        return (yield from self.carry(work, attempts))

    def note(self, work: Work, outputs: Outputs[Any]) -> int:
        """Remember whether a small call had a large reply. Returns the size of the outputs."""
        size = 0 if work.keep else sum(map(byte_size, outputs.values()))
        if work.size >= LARGE_BYTES or work.keep or work.kind == "read":
            return size
        if size >= LARGE_BYTES:
            if len(self._large_replies) >= _TARGETS_REMEMBERED:
                self._large_replies.clear()
            self._large_replies[work[:2]] = size
        elif self._large_replies:
            self._large_replies.pop(work[:2], None)
        return size

    def _send_what_may_write(self, work: Work, attempts: Attempts) -> Plan[Outputs[Any]]:
        attempts.resends = False
        try:
            return (yield from self._send(work, attempts))
        except NoReplyError as lost:
            attempts.resends = True
            yield Pause(attempts.pause_after(lost))
            yield from self.resending.require_safe(work, lost, attempts)
        return (yield from self._send(work, attempts))

    def _send(self, work: Work, attempts: Attempts) -> Plan[Outputs[Any]]:
        shared = (yield from self._send_locally(work, attempts)) if self.expected_size(work) >= LARGE_BYTES else None
        if shared is not None:
            return shared
        call = self._dialect.transfer(work) if work.size > MAX_INLINE_BYTES else None
        outputs: Outputs[Any] = yield Send(call or self._dialect.carry(work), attempts)
        return outputs

    def _send_locally(self, work: Work, attempts: Attempts) -> Plan[Outputs[Any] | None]:
        """Try the local socket. None leaves the call, or its retries, to the network."""
        try:
            return (yield from self.local.call(work, attempts))
        except OdlaError as error:
            if error.cause is Cause.UNAVAILABLE or error.cause in _FOR_THE_NETWORK_TO_SAY:
                self.local.disconnect()
            if error.cause not in _FOR_THE_NETWORK_TO_SAY:
                yield Pause(attempts.pause_after(error))
            return None
