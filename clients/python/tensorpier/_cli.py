"""The `tensorpier` command."""

import atexit
import gc
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tensorpier import (
    AsyncClient,
    Client,
    OdlaError,
    __version__,
    _bench,
    _bench_inputs,
    _chat,
    _requests,
    _tables,
    _top,
    _usage,
)
from tensorpier._array_files import name_arrays, read_arrays, show_arrays, write_arrays
from tensorpier._connect import DEFAULT_TIMEOUT, DEFAULT_URL
from tensorpier._text import Sampling
from tensorpier.protocol.device_listing import device_listing
from tensorpier.protocol.documents import OpSchema

# Locals stay out of tracebacks, as the key is among them.
app = typer.Typer(
    help="Call a tensorpier server.", no_args_is_help=True, add_completion=False, pretty_exceptions_show_locals=False
)

_URL_HELP = "grpc://, grpcs://, http:// or https://"
Timeout = Annotated[float, typer.Option(help="In seconds.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Save to this .npz (or .npy, for one result).")]


class Connection(NamedTuple):
    """The options that every command takes."""

    url: Annotated[str, typer.Option("--url", "-u", help=_URL_HELP)] = DEFAULT_URL
    key: Annotated[str | None, typer.Option(envvar="TENSORPIER_KEY", help="Sent as a bearer token.")] = None
    ca_file: Annotated[Path | None, typer.Option(envvar="TENSORPIER_CA_FILE", help="The authorities to trust.")] = None
    cert_file: Annotated[Path | None, typer.Option(envvar="TENSORPIER_CLIENT_CERT", help="A client certificate.")] = (
        None
    )
    # Not TENSORPIER_KEY_FILE, which to the server is a file with a bearer token.
    key_file: Annotated[Path | None, typer.Option(envvar="TENSORPIER_CLIENT_KEY", help="Its private key.")] = None

    def client(self, **options: Any) -> Client:
        return Client(**self._asdict(), **options)


def _command(run: Callable[..., None]) -> Callable[..., None]:
    """Add a command whose first parameter is a `Connection`. Typer has no groups of options of its own."""

    @wraps(run)
    def with_connection(**arguments: Any) -> None:
        run(Connection(*map(arguments.pop, Connection._fields)), **arguments)

    _, *own = inspect.signature(run).parameters.values()
    shared = inspect.signature(Connection).parameters.values()
    with_connection.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return app.command()(with_connection)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    url: Annotated[str, typer.Option("--url", "-u", envvar="TENSORPIER_URL", help=_URL_HELP)] = DEFAULT_URL,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    # --url works before the command as well as after it.
    context.default_map = {context.invoked_subcommand or "": {"url": url}}


@_command
def status(connection: Connection, as_json: AsJson = False) -> None:
    """Show whether the server is ready, and its device. Exits with 1 unless it is ready."""
    with connection.client(retries=0) as pier:
        found = pier.status()
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        state = "ready" if found["ready"] else f"not ready: {found['reason']}"
        print(f"tensorpier {found['version']} at {connection.url} is {state}")
        print(f"device {found['device']}, {found['queued']} queued, {found['worker_restarts']} worker restarts")
    raise typer.Exit(0 if found["ready"] else 1)


@_command
def devices(connection: Connection, as_json: AsJson = False) -> None:
    """List the devices that the server uses and has, and why it lacks each other type."""
    with connection.client(retries=0) as pier:
        found = pier.devices()
    print(json.dumps(found, indent=2) if as_json else device_listing(found, found["in_use"]))


@_command
def models(connection: Connection, as_json: AsJson = False) -> None:
    """List the models, with their inputs and outputs."""
    with connection.client(retries=0) as pier:
        states = pier.models()
        if as_json:
            print(json.dumps(states, indent=2))
            return
        _tables.print_models(
            (each, pier.model_metadata(each["name"], version=each["version"]) if each["state"] == "READY" else None)
            for each in states
        )


@_command
def ops(
    connection: Connection,
    name: Annotated[str | None, typer.Argument(help="Describe this op in full.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the ops, or describe one."""
    with connection.client(retries=0) as pier:
        schemas = pier.ops()
        chosen = None if name is None else _find_op(schemas, name)
        if name is not None and chosen is None:
            pier.op_shapes(name, [])  # for the server's reason
    if as_json:
        print(json.dumps(chosen or schemas, indent=2))
    elif chosen is None:
        _tables.print_ops(schemas)
    else:
        _tables.print_op(chosen)


@_command
def infer(
    connection: Connection,
    model: str,
    files: Annotated[list[str], typer.Argument(help="FILE.npz, NAME=FILE.npy, or .npy files in the model's order.")],
    output: Output = None,
    version: Annotated[str | None, typer.Option(help="The highest by default.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run a model on arrays from files."""
    arrays = read_arrays(files)
    with connection.client(timeout=timeout) as pier:
        names = [spec["name"] for spec in pier.model_metadata(model, version=version)["inputs"]]
        results = pier.infer(model, name_arrays(arrays, names), version=version)
    _deliver(results, output)


@_command
def chat(
    connection: Connection,
    model: Annotated[str | None, typer.Argument(help="By default, the only one that can chat.")] = None,
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Answer this, followed by any piped text, and exit.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Of each answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. The model's own by default.")] = None,
    seed: Annotated[int | None, typer.Option(help="For answers that repeat.")] = None,
    timeout: Annotated[float | None, typer.Option(help="In seconds, for each answer.")] = None,
) -> None:
    """Chat with a model. Ctrl-C stops an answer, and Ctrl-D leaves."""
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed)
    with connection.client(retries=0) as pier:
        conversation = _chat.Chat(pier, model or _chat.only_chat_model(pier), system, sampling, timeout)
        if (question := _chat.given_question(prompt or [])) is None:
            conversation.converse()
        else:
            conversation.ask(question)


@_command
def bench(
    connection: Connection,
    model: str,
    files: Annotated[list[str] | None, typer.Argument(help="As for infer. Other inputs are made up.")] = None,
    concurrency: _bench.Concurrency = None,
    seconds: _bench.Seconds = 2.0,
    batch: _bench_inputs.Batch = None,
    length: _bench_inputs.Length = None,
    shape: _bench_inputs.Shapes = None,
    version: Annotated[str | None, typer.Option(help="The highest by default.")] = None,
    timeout: Annotated[float, typer.Option(help="In seconds, for each request.")] = DEFAULT_TIMEOUT,
    shared_memory: Annotated[bool, typer.Option(help="For large tensors, on the server's host.")] = True,
    as_json: AsJson = False,
) -> None:
    """Measure a model's rate and latency by concurrency."""
    load, arrays = _bench.parse_load(concurrency, seconds), read_arrays(files or [])
    with connection.client(timeout=timeout, retries=0) as pier:
        specs = pier.model_metadata(model, version=version)["inputs"]
    inputs = _bench_inputs.complete_inputs(specs, arrays, shape or [], batch, length)
    caller = AsyncClient(**connection._asdict(), timeout=timeout, retries=0, shared_memory=shared_memory)
    raise typer.Exit(_bench.bench(caller, model, version, inputs, load, as_json))


@_command
def run_op(
    connection: Connection,
    op: Annotated[str, typer.Argument(help="A name or a number.")],
    files: Annotated[list[str], typer.Argument(help=".npy or .npz files, in the op's order unless arrays are named.")],
    param: Annotated[list[str] | None, typer.Option("--param", "-p", help="NAME=VALUE; may be repeated.")] = None,
    output: Output = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run an op on arrays from files."""
    arrays = read_arrays(files)
    params = dict(map(_parse_param, param or []))
    with connection.client(timeout=timeout) as pier:
        schema = _find_op(pier.ops(), op)
        order = [tensor["name"] for tensor in schema["inputs"]] if schema else []
        given = [name for name, _ in arrays]
        if set(given) == set(order[: len(arrays)]):
            arrays.sort(key=lambda named: order.index(named[0] or ""))
        elif any(name in order and order.index(name) != position for position, name in enumerate(given)):
            raise ValueError(f"the op's inputs are {', '.join(order)}; only the last may be left out")
        # Client.run_op leaves out the names of the outputs, which a file needs.
        work = _requests.run_op(op, params, None, 0, keep=False)([array for _, array in arrays])
        results = pier._follow(pier._carry(work, pier._attempts(timeout)))
    _deliver(results, output)


@_command
def upload(
    connection: Connection,
    path: Annotated[Path, typer.Argument(help="An .onnx file or a model's folder.")],
    name: Annotated[str | None, typer.Option(help="The file's or the folder's by default.")] = None,
    timeout: Annotated[float, typer.Option(help="In seconds, for each chunk and for the load.")] = DEFAULT_TIMEOUT,
) -> None:
    """Upload a model that only your tenant can see, and print its name."""
    with connection.client(timeout=timeout) as pier:
        print(pier.upload(path, name=name))


@_command
def pin(connection: Connection, model: str, version: str, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Serve only this version of a model, across loads, reloads and restarts, until unpin."""
    with connection.client(timeout=timeout) as pier:
        pier.pin(model, version)
    print(f"{model} is pinned to version {version}")


@_command
def unpin(connection: Connection, model: str, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Go back to the versions that a model's version policy selects."""
    with connection.client(timeout=timeout) as pier:
        pier.unpin(model)
    print(f"{model} is not pinned")


@_command
def usage(
    connection: Connection,
    since: Annotated[str | None, typer.Option(help="2026-03, 2026-03-01T09:30Z or 7d; local if no zone.")] = None,
    until: Annotated[str | None, typer.Option(help="The end, which is left out. A date means its start.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each tenant and model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what your tenant has used or, for an admin, what each has."""
    if as_csv and as_json:
        raise ValueError("give only one of --csv and --json")
    if as_csv and since is None and until is None:
        since = "1970-01-01T00:00Z"  # only a period has the tenants that were removed
    with connection.client(retries=0) as pier:
        tenants = pier.usage(since=since, until=until)
    if as_csv:
        _usage.write_csv(tenants, sys.stdout)
    elif as_json:
        print(json.dumps(tenants, indent=2))
    else:
        _tables.print_usage(tenants)


@_command
def top(
    connection: Connection,
    once: Annotated[bool, typer.Option("--once", help="Print one view and exit, as it does into a pipe.")] = False,
    interval: Annotated[float, typer.Option("--interval", "-n", min=0.1, help="Seconds between updates.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Watch shares of device time, queues, latency, memory, models and faults. Ctrl-C ends it."""
    with connection.client(retries=0, timeout=_top.PATIENCE_SECONDS) as pier:
        if as_json:
            print(json.dumps(pier.overview(), indent=2))
        elif once or not sys.stdout.isatty():
            _top.print_once(pier, connection.url)
        else:
            _top.watch(pier, connection.url, interval)


def _find_op(schemas: Sequence[OpSchema], name: str) -> OpSchema | None:
    for schema in schemas:
        if name.lower() in (schema["name"].lower(), str(schema.get("number"))):
            return schema
    return None


def _parse_param(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"param {text!r} is not of the form NAME=VALUE")
    try:
        return name.strip(), json.loads(value.lower())
    except ValueError:
        return name.strip(), value


def _deliver(results: dict[str, Any], output: Path | None) -> None:
    if output is not None:
        write_arrays(output, results)
    print(show_arrays(results, with_values=output is None))


def main() -> None:
    atexit.register(gc.freeze)  # Python's last collections would take a fifth of a short command's time
    try:
        app()
    except OdlaError as error:
        sys.exit(f"tensorpier: {error.status.wire_name}: {error}")
    except (ValueError, OSError) as error:
        sys.exit(f"tensorpier: {error}")
