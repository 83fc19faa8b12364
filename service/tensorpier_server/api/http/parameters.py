"""Puts the parameters of an HTTP request's body into its context."""

from tensorpier.protocol.errors import Cause
from tensorpier_server.api import extras, rules
from tensorpier_server.api.http import bodies
from tensorpier_server.tenants.request_context import RequestContext

NO_PARAMETERS = bodies.Parameters()


def set_model_parameters(context: RequestContext, body: bodies.InferRequest) -> bodies.Parameters:
    """`set_parameters`, with what only a model takes."""
    if (given := body.parameters) is not None:
        custom = given.custom if isinstance(given, bodies.CustomParameters) else {}
        context.extras = extras.with_sequence(custom, given.sequence_id, given.sequence_start, given.sequence_end)
        _apply(context, given)
        if given.stacked:
            rules.set_stacked(context, given.stacked)
    if body.id is not None and body.id != "":
        context.extras = extras.with_id(context.extras, str(body.id))
    return given or NO_PARAMETERS


def set_parameters(context: RequestContext, parameters: bodies.Parameters | None) -> bodies.Parameters:
    """Put a request's parameters into its context, and return them, or the defaults."""
    if parameters is None:
        return NO_PARAMETERS
    require_no_sequence(parameters)
    _apply(context, parameters)
    return parameters


def require_no_sequence(parameters: bodies.Parameters) -> None:
    if parameters.sequence_id or parameters.sequence_start or parameters.sequence_end:
        raise Cause.BAD_REQUEST.error("only a model's requests can be part of a sequence; leave sequence_id out")


def _apply(context: RequestContext, parameters: bodies.Parameters) -> None:
    if parameters.timeout or parameters.priority:
        rules.set_schedule(context, parameters.timeout or 0, parameters.priority or 0)
    if parameters.keep:
        context.keep = rules.residency(parameters.keep)
