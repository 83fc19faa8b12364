"""Decides when recorded steps run, and which of their results stay on the server or come to the client."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorpier._resident import Leased
from tensorpier._retries import Attempts, Timeout
from tensorpier._xp import programs
from tensorpier._xp.nodes import MAX_BACKLOG, SMALL_BYTES, Constant, Failure, Node, Source, Step, argument, op, resident
from tensorpier.protocol.errors import Cause, OdlaError, TooLargeError
from tensorpier.protocol.tensors import Array

if TYPE_CHECKING:
    from tensorpier._client import Client

_MAX_COMPANIONS = 32


class Hold:
    """Marks a node as the value of a user's array or, without `is_array`, as one that views may yet be made from."""

    __slots__ = ("__weakref__", "node")

    def __init__(self, node: Node, is_array: bool = True) -> None:
        self.node = node
        if is_array:
            node.hold = weakref.ref(self)
        if node.is_pending:
            _pending[id(self)] = self


# Of all clients, since any may read another's tensor. The oldest is first.
_pending: weakref.WeakValueDictionary[int, Hold] = weakref.WeakValueDictionary()
_changing = threading.Lock()


def _held_and_pending() -> Iterable[Node]:
    """The newest first."""
    for reference in reversed(_pending.valuerefs()):
        if (hold := reference()) is not None:
            if hold.node.is_pending and hold.node.failure is None:
                yield hold.node
            else:
                _pending.pop(id(hold), None)


def _walk(roots: Iterable[Node]) -> dict[Node, Source]:
    """Each node after its inputs, with its source as it is now: another thread may give it a result meanwhile."""
    done: dict[Node, Source] = {}
    stack: list[tuple[Node, Source | None]] = [(root, None) for root in reversed([*roots])]
    while stack:
        node, source = stack.pop()
        if source is not None:
            done[node] = source
        elif node not in done:
            source = node.source
            if type(source) is Step:
                stack.append((node, source))
                stack += [(each, None) for each in source.inputs[::-1]]
            else:
                done[node] = source
    return done


def _steps(roots: Iterable[Node]) -> dict[Node, Step]:
    return {node: source for node, source in _walk(roots).items() if type(source) is Step}


def _reading(nodes: Iterable[Node], candidates: Sequence[Node]) -> list[Node]:
    """Those of the candidates that are among the nodes, or are made from one."""
    reached = set(nodes)
    for node, step in _steps(candidates).items():
        if not reached.isdisjoint(step.inputs):
            reached.add(node)
    return [node for node in candidates if node in reached]


def _small_beside(steps: dict[Node, Step], newest: int) -> list[Node]:
    """The user's small arrays that share some of these steps, and would repeat them later."""
    recent = [each for each in islice(_held_and_pending(), newest) if each.is_held and each.is_small]
    return _reading(steps, [each for each in reversed(recent) if each not in steps])


def _is_of_the_arrays(error: OdlaError) -> bool:
    """Whether a run of other arrays could succeed, as it could not with a server that is slow or out of reach."""
    return isinstance(error, TooLargeError) or not (error.retryable or error.cause is Cause.TIMEOUT)


def _failure_of(
    run: Callable[[Sequence[Node], Attempts], None], nodes: Sequence[Node], attempts: Attempts
) -> Failure | None:
    try:
        run(nodes, attempts)
    except OdlaError as error:
        if not _is_of_the_arrays(error):
            raise
        return error.cause, str(error)
    return None


def _resolve(node: Node, expected: Source, result: Source) -> None:
    with _changing:
        if node.source is expected:
            node.source, node.backlog = result, 0


class Evaluator:
    """Runs one client's recorded steps.

    A run either keeps all its outputs or returns them all. So a fetch is one round trip that keeps nothing: small
    arrays that the user holds come with it, and large ones stay as steps. Those are kept once they are needed again.
    """

    def __init__(self, client: "Client") -> None:
        self.client = client

    def snapshot(self, array: Array) -> Node:
        """The array as it is now. A large one goes to the server at once."""
        return argument(array) if array.nbytes <= SMALL_BYTES else resident(self._put(array))

    def own(self, node: Node) -> Node:
        """A node for one array alone, since an op may write to that array's tensor, or `free` may end it."""
        source = node.source
        if isinstance(source, Constant):
            return argument(source.array())
        if node.hold is not None:
            is_known = isinstance(source, np.ndarray)
            node = Node(source, node.shape, node.dtype) if is_known else op("Identity", [node], node.shape)
        if node.is_pending:
            node.backlog += 1
            if node.backlog > MAX_BACKLOG:
                self.settle(node)
        return node

    def settle(self, node: Node) -> None:
        """Compute it now, so that nothing has to be recorded or computed from before it."""
        if not node.is_pending:
            return
        attempts = self._attempts(...)
        if beside := _small_beside(_steps([node]), 2 * MAX_BACKLOG):
            _failure_of(self._settle, [*beside, node], attempts)
        self._settle([node], attempts)

    def fetch(self, node: Node, timeout: Timeout = ...) -> Array:
        if node.is_pending:
            attempts = self._attempts(timeout)
            self._keep_what_repeats(self._last_piece([node], attempts), node, attempts)
            if steps := _steps([node]):
                values = self._fetch_with_companions(node, steps, attempts)
                if values is not None and not node.is_small:
                    return values
        source = node.source
        if isinstance(source, Leased):
            fetched: Array = self.client._follow(source._read(timeout))
            return fetched
        assert isinstance(source, np.ndarray)
        return source.copy()

    def tensor_of(self, node: Node) -> Leased:
        """The node as a resident tensor, for a call that may change or drop it."""
        while not isinstance(source := node.source, Leased):
            if isinstance(source, np.ndarray):
                _resolve(node, source, self._put(source))
            else:
                self._settle([node], self._attempts(...), keep=True)
        self.release(node, ...)
        return source

    def release(self, node: Node, timeout: Timeout) -> None:
        """Compute the user's arrays that still have to read this tensor.

        One that cannot be computed does not fail the caller. It fails from then on, as the tensor may have changed.
        """
        if not node.was_read or self.client._own_leases().closed.is_set():
            return
        if readers := _reading([node], [*dict.fromkeys(_held_and_pending())][::-1]):
            attempts = self._attempts(timeout)
            if _failure_of(self._settle, readers, attempts):
                for reader in readers:
                    reader.failure = _failure_of(self._settle_alone, [reader], attempts)
        node.was_read = False

    def _attempts(self, timeout: Timeout) -> Attempts:
        if self.client._own_leases().closed.is_set():
            raise Cause.BAD_REQUEST.error("the client that made this resident tensor is closed")
        return self.client._attempts(timeout)

    def _put(self, array: Array) -> Leased:
        tensor = self.client.put(array)._node().source
        assert isinstance(tensor, Leased)
        return tensor

    def _keep_what_repeats(self, steps: Iterable[Node], node: Node, attempts: Attempts) -> None:
        """Keep the user's large arrays that have run before. If other large steps would still repeat, keep all."""
        large = [each for each in steps if not each.is_small]
        with suppress(TooLargeError):  # without room for them, they are computed each time
            if repeated := [each for each in large if each.was_run and each.is_held]:
                self._run(repeated, True, attempts)
                large = [each for each in _steps([node]) if not each.is_small]
            if any(each.was_run for each in large):
                self._run([each for each in large if each.is_held], True, attempts)

    def _fetch_with_companions(self, node: Node, steps: dict[Node, Step], attempts: Attempts) -> Array | None:
        """Companions are the user's small arrays on the way to the node, or beside it."""
        within = [each for each in steps if each.is_held and each.is_small]
        beside = _small_beside(steps, 2 * _MAX_COMPANIONS)
        companions = [each for each in within[-_MAX_COMPANIONS:] + beside[-_MAX_COMPANIONS:] if each is not node]
        if beside and len([*programs.pieces(_steps([node, *companions]))]) > 1:
            companions = [each for each in companions if each in steps]
        try:
            return self._run([node, *companions], False, attempts).get(node)
        except OdlaError as error:
            if not beside or not _is_of_the_arrays(error):
                raise
        return self._run([node], False, attempts).get(node)

    def _settle(self, nodes: Sequence[Node], attempts: Attempts, keep: bool = False) -> None:
        """Give the nodes their results, and with them the user's arrays on the way there."""
        wanted = {*nodes}
        self._finish(
            [each for each in self._last_piece(nodes, attempts) if each in wanted or each.is_held], attempts, keep
        )

    def _settle_alone(self, nodes: Sequence[Node], attempts: Attempts) -> None:
        """Without the user's arrays on the way there, for which there may be no room."""
        self._last_piece(nodes, attempts)
        self._finish(nodes, attempts)

    def _finish(self, nodes: Sequence[Node], attempts: Attempts, keep: bool = False) -> None:
        self._run(nodes, keep or not all(each.is_small for each in nodes), attempts)

    def _last_piece(self, roots: Sequence[Node], attempts: Attempts) -> list[Node]:
        """Runs the first steps for as long as the rest are too many for one call, and gives the rest."""
        steps = _steps(roots)
        pieces = [*programs.pieces(steps)]
        if len(pieces) == 1:
            return pieces[0]
        numbers = {node: number for number, piece in enumerate(pieces) for node in piece}
        wanted = {each for node, step in steps.items() for each in step.inputs if numbers.get(each) != numbers[node]}
        wanted.update(roots)
        del steps, numbers  # so that each piece's results are freed after their last use
        while len(pieces) > 1:
            piece = pieces.pop(0)
            self._finish([each for each in piece if each in wanted or each.is_held], attempts)
            wanted.difference_update(piece)
        return pieces[0]

    def _run(self, nodes: Sequence[Node], keep: bool, attempts: Attempts) -> dict[Node, Any]:
        """Leaves out the nodes that another thread has computed meanwhile."""
        sources = _walk(nodes)
        if not (outputs := [node for node in nodes if type(sources[node]) is Step]):
            return {}
        made = self.client._follow(self.client._carry(programs.work_for(sources, outputs, keep), attempts))
        results = dict(zip(outputs, made.values(), strict=True))
        for node in sources:
            node.was_run = True
        for node, result in results.items():
            if result.shape != node.shape or result.dtype != node.dtype:
                raise Cause.INTERNAL.error(
                    f"the server made {result.dtype} {result.shape}, not {node.dtype} {node.shape}"
                )
            if keep or node.is_small:
                _resolve(node, sources[node], result._node().source if keep else result)
        return results
