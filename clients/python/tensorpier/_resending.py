"""Whether a call that got no reply can be sent again. One that writes to a resident tensor cannot: it may have run."""

from weakref import WeakValueDictionary

from tensorpier._calls import Dialect
from tensorpier._correlation import not_retried
from tensorpier._plans import Plan, Send
from tensorpier._retries import Attempts
from tensorpier._work import Work
from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.documents import ModelMetadata, OpSchema
from tensorpier.protocol.errors import OdlaError

# Models that are made of steps, which may be ops that write.
_GRAPH_PLATFORMS = ("tensorpier_computation", "ensemble")


class ResendPolicy:
    """Tells the calls that may write from those that only read. It asks the server only where that matters."""

    def __init__(self, dialect: Dialect) -> None:
        # The handles of this client's computations that write to nothing, by id.
        self.read_only: WeakValueDictionary[str, object] = WeakValueDictionary()
        self._dialect = dialect
        self._reading_ops: set[str] = set()

    def is_safe(self, work: Work) -> bool:
        """Whether the call is known to write nothing, without asking."""
        if work.kind == "infer" and is_computation_id(work.target):
            return work.target in self.read_only
        return str not in [type(given) for _, given in work.inputs]

    def may_write(self, work: Work, attempts: Attempts) -> Plan[bool]:
        """For a call that is not known to be safe."""
        if work.kind == "run_op":
            if work.target not in self._reading_ops:
                self._reading_ops = _reading((yield Send(self._dialect.ops(), attempts)))
            return work.target not in self._reading_ops
        if is_computation_id(work.target):
            return True
        metadata: ModelMetadata = yield Send(self._dialect.model_metadata(work.target, work.version), attempts)
        return metadata["platform"] in _GRAPH_PLATFORMS

    def require_safe(self, work: Work, lost: OdlaError, attempts: Attempts) -> Plan[None]:
        """Raises unless the call, whose reply was `lost`, writes nothing."""
        if not (yield from self.may_write(work, attempts)):
            return
        raise not_retried(
            f"the call got no reply, and was not sent again because it may have changed a resident tensor: {lost}", lost
        )


def _reading(ops: list[OpSchema]) -> set[str]:
    """The names and numbers of the ops that write to no input."""
    reading = [op for op in ops if not any(each.get("modified") for each in op["inputs"])]
    return {op["name"] for op in reading} | {str(op["number"]) for op in reading if "number" in op}
