"""A job as the messages that an instance takes, and an instance's outputs as the job's."""

from collections.abc import Iterator

from tensorpier.protocol.errors import Cause
from tensorpier_server.executor.instance_process import InstanceProcess
from tensorpier_server.ipc import instance_messages as messages
from tensorpier_server.ipc.instance_messages import SEQUENCE_END, SEQUENCE_START, UNHEARD
from tensorpier_server.scheduler.instances.runs import Run
from tensorpier_server.scheduler.requests import Request
from tensorpier_server.spec.config_tensors import Links
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.request_context import RequestContext, RequestExtras


def messages_for(
    request: Request, ids: Iterator[int], process: InstanceProcess, run: Run, position: int
) -> list[messages.Request]:
    """Its own, after those that fill the empty slots before it."""
    job, context, pack, made = request.job, request.context, process.pack, []
    extras = None if context.extras is None and context.timeout is None else _extras_of(context)
    if (step := job.sequence) is not None:
        if step.slot.process not in (None, process.identity):
            step.slot.is_lost = True
            raise Cause.WORKER_LOST.error(f"the sequence's state was lost with its instance of {job.target.label}")
        step.slot.process, flags = process.identity, SEQUENCE_START * step.start | SEQUENCE_END * step.end
        extras = (extras or messages.Extras())._replace(sequence_id=step.id, flags=flags)
        if step.filler is not None and step.slot.position > position:
            filler = messages.Request(UNHEARD, pack(step.filler().items(), run.in_use), job.outputs)
            made = [filler] * (step.slot.position - position)
    return [*made, messages.Request(next(ids), pack(job.inputs.items(), run.in_use), job.outputs, extras)]


def as_listed(outputs: Tensors, request: Request) -> Tensors:
    """With the shapes that the config's `reshape` gives them."""
    if isinstance(links := request.job.params, Links):
        for name, (_, reshape) in links.outputs.items():
            if reshape is not None and name in outputs:
                outputs[name] = outputs[name].reshape(reshape.of(f"output {name!r}", outputs[name].shape))
    return outputs


def _extras_of(context: RequestContext) -> messages.Extras:
    own = context.extras or RequestExtras()
    flags = SEQUENCE_START * own.sequence_start | SEQUENCE_END * own.sequence_end
    return messages.Extras(own.id, own.parameters, own.sequence_id, flags, round((context.timeout or 0) * 1e6))
