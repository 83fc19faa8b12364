"""An instance's main loop: it imports the model's file, and runs its batches one after another."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import logging
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorpier_server.backends.python import link, pb_utils
from tensorpier_server.backends.python.auto_complete import ModelConfig
from tensorpier_server.backends.python.inference import InferenceRequest, InferenceResponse
from tensorpier_server.backends.python.link import Exchange, Link
from tensorpier_server.backends.python.plain import PlainModel
from tensorpier_server.backends.python.tensors import Codec, StatusError
from tensorpier_server.backends.python.threads import event_loop, follow_async_queues, follow_threads, serving
from tensorpier_server.ipc import instance_messages as messages
from tensorpier_server.ipc.instance_messages import UNHEARD, Executed, Failure, Ready, Respond

_POLL_SECONDS = 0.002
_OURS = str(Path(__file__).parent)


class _Instance:
    """A model that has been set up."""

    def __init__(self, load: messages.Load) -> None:
        self._link = link.current
        self._name = load.args["model_name"]
        self._loop: Any = None  # for an `async def execute`
        module, args, completed = _import(Path(load.file), load.args["model_repository"]), load.args, None
        if not hasattr(module, "TritonPythonModel"):
            model: Any = PlainModel(_plain_class(module)())
        else:
            model = module.TritonPythonModel()
        if not hasattr(model, "execute"):
            raise StatusError("BAD_REQUEST", "its TritonPythonModel has no method execute")
        if hasattr(model, "auto_complete_config"):
            config = ModelConfig(args["model_config"])
            # Triton calls it on the class, so it may lack both `self` and `staticmethod`.
            takes_self = len(inspect.signature(model.auto_complete_config).parameters) > 0
            (model if takes_self else type(model)).auto_complete_config(config)
            args = {**args, "model_config": str(config)}
            completed = json.loads(args["model_config"])
        self._link.decoupled = pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
        if hasattr(model, "initialize"):
            model.initialize(args)
        self.model = model
        self.ready = Ready(completed, _device_bytes())

    def execute(self, batch: list[messages.Request]) -> tuple[Executed, list[Exchange]]:
        began = called = time.perf_counter()
        exchanges = [self._link.open(request) for request in batch]
        serving.set(tuple([request.id for request in batch]))
        try:
            requests = [InferenceRequest.received(each, exchanges[at], self._name) for at, each in enumerate(batch)]
            called = time.perf_counter()
            returned = self.model.execute(requests)
            if inspect.iscoroutine(returned):
                returned = self._await(returned, exchanges)
            ended = time.perf_counter()
            responses, raised = self._responses(requests, exchanges, returned), None
        except Exception as error:
            ended, responses, raised = time.perf_counter(), [], _failure(error)
            for exchange in exchanges:
                exchange.cancelled = True
                self._link.close(exchange)
        return Executed(responses, raised, (called - began, ended - called, time.perf_counter() - ended)), exchanges

    def warm_up(self, order: messages.WarmUp) -> Ready | Failure:
        for _ in range(order.runs):
            executed, (exchange,) = self.execute([order.request])
            while not exchange.closed:
                time.sleep(_POLL_SECONDS)
            if failure := executed.raised or exchange.failure:
                return failure
        return self.ready._replace(device_bytes=_device_bytes())

    def _responses(self, requests: list[InferenceRequest], exchanges: list[Exchange], returned: Any) -> list[Respond]:
        if returned is None and (self._link.decoupled or all(request.sender for request in requests)):
            return []
        if self._link.decoupled:
            raise TypeError("execute of a decoupled model must return None")
        if not isinstance(returned, (list, tuple)) or len(returned) != len(requests):
            raise TypeError(
                f"execute must return a list with one response for each request, of which {len(requests)} came"
            )
        for at, response in enumerate(returned):
            is_excused = response is None and (requests[at].sender or exchanges[at].id == UNHEARD)
            if not isinstance(response, InferenceResponse) and not is_excused:
                raise TypeError(f"execute must return InferenceResponses, and not {type(response).__name__}")
        made = []
        for at, response in enumerate(returned):
            if response is not None:
                outputs, failure = response.contents()
                made.append(self._link.response(exchanges[at], outputs, failure, final=True))
        return [message for message in made if message is not None]

    def _await(self, coroutine: Any, exchanges: list[Exchange]) -> Any:
        """As in Triton, the coroutines of a decoupled model's batches run side by side."""
        import asyncio  # it is slow to import, and few models need it

        if self._loop is None:
            self._loop = event_loop()
            if self._link.decoupled:
                follow_async_queues()
                batch = serving.set(())
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
                serving.reset(batch)
        if not self._link.decoupled:
            return self._loop.run_until_complete(coroutine)
        running = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        running.add_done_callback(functools.partial(self._fail_if_raised, exchanges))
        return None

    def _fail_if_raised(self, exchanges: list[Exchange], ended: Any) -> None:
        if (error := ended.exception()) is not None:
            failure = _failure(error)
            if len(exchanges) > 1:  # its text may tell of another request's input
                failure = Failure("LIBRARY_FAILED", "the model raised an exception in this request's batch")
            for exchange in exchanges:
                self._link.respond(exchange, {}, failure, True)


def serve(work: int, control: int, inputs: int, outputs: int) -> None:
    engine = link.current = Link(work, control)
    orders = link.receive_all(work)
    load = next(orders)
    engine.codec, engine.model_dir = Codec(load, inputs, outputs), str(Path(load.file).parent)
    follow_threads()
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = pb_utils
    try:
        instance = _Instance(load)
    except Exception as error:
        engine.send(_failure(error))
        os._exit(1)
    engine.send(instance.ready)
    for order in orders:
        if isinstance(order, messages.Execute):
            if order.released:
                engine.codec.release(order.released)
            engine.send(instance.execute(order.requests)[0])
        elif isinstance(order, messages.WarmUp):
            engine.send(instance.warm_up(order))
        else:
            serving.set(())
            try:
                getattr(instance.model, "finalize", lambda: None)()
            except Exception as error:
                _failure(error)
            return


def _import(file: Path, model_folder: str) -> ModuleType:
    """As in Triton, the model is in a package of its folder, so both `import x` and `from . import x` find a file."""
    if b"TritonPythonModel" not in file.read_bytes():  # Triton's models expect the server's directory
        os.chdir(file.parent)
    sys.path += dict.fromkeys([str(file.parent), model_folder])  # last, so that no file hides an installed module
    package = sys.modules["_model_folder"] = ModuleType("_model_folder")
    package.__path__ = [str(file.parent)]
    name = f"{package.__name__}.{file.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_loader(name, loader := importlib.machinery.SourceFileLoader(name, str(file)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _plain_class(module: ModuleType) -> Any:
    """The one class of the file that has `predict`, leaving out bases and, if need be, those without `load`."""
    own = {each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__}
    found = [each for each in own if hasattr(each, "predict") and not own.intersection(type.__subclasses__(each))]
    found = [each for each in found if hasattr(each, "load")] or found
    if len(found) != 1:
        names = " and ".join(sorted(each.__name__ for each in found)) or "none"
        raise StatusError(
            "BAD_REQUEST", f"it needs a class TritonPythonModel, or one class with a method predict, and has {names}"
        )
    return found[0]


def _device_bytes() -> int:
    with contextlib.suppress(KeyError, AttributeError):
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            return int(max(map(cuda.memory_reserved, range(cuda.device_count()))))
    return 0


def _failure(error: BaseException) -> Failure:
    """A `ValueError` is put down to the request. Any other is the model's, and the log says where it was raised."""
    if isinstance(error, StatusError):
        return Failure(error.cause, str(error))
    text = f"{type(error).__name__}: {error}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith((_OURS, "<"))
    ]
    places = "".join(f", at {Path(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames[::-1])
    link.current.send(messages.Log(logging.WARNING, f"it raised {text[:1000]!r}{places}"))
    causes = ((ValueError, "BAD_REQUEST"), (MemoryError, "TOO_LARGE"), (BaseException, "LIBRARY_FAILED"))
    return Failure(next(cause for kind, cause in causes if isinstance(error, kind)), text)
