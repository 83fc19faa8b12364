"""The interfaces that users call. Each way of calling is a function that returns one answer's array or text."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections import deque
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openai
import tritonclient.http

import tensorpier
from benchmarks import stock_client

INTERFACES = (
    *(HTTP := "HTTP", GRPC := "gRPC", JSON := "JSON"),
    *(SDK := "SDK", SDK_HTTP := "SDK, HTTP", ASYNC := "async"),
    *(MAP := "`map`", MAP_HTTP := "`map`, HTTP", OPENAI := "OpenAI", COMMAND := "CLI"),
)
STOCK = {HTTP: ("http", True), GRPC: ("grpc", True), JSON: ("http", False)}  # the protocol, and whether it is binary
_IN_FLIGHT = 16


class Many(NamedTuple):
    """A call that does the same work `count` times."""

    call: object
    count: int


class Callers(contextlib.ExitStack):
    """Open clients of one server."""

    def __init__(self, server):
        super().__init__()
        self.server = server
        self.urls = {door: f"{door}://{address}" for door, address in server.addresses.items()}
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def stock(self, interface, model, inputs, output, **options):
        """`tritonclient`, which builds its request in each call, as the SDK does."""
        door, binary = STOCK[interface]
        infer = self.enter_context(stock_client.connect(self.server, door, binary=binary))
        if not binary:
            options["outputs"] = [tritonclient.http.InferRequestedOutput(output, binary_data=False)]
        return lambda **more: infer(model, stock_client.tensors(door, inputs, binary), **options, **more).as_numpy(
            output
        )

    def stock_many(self, model, inputs, output, count):
        """`tritonclient` over HTTP with several calls in flight, which is the fastest that it has."""
        client = tritonclient.http.InferenceServerClient(self.server.addresses["http"], concurrency=_IN_FLIGHT)
        self.enter_context(client)

        def call():
            sent = [client.async_infer(model, stock_client.tensors("http", inputs)) for _ in range(count)]
            return [each.get_result().as_numpy(output) for each in sent][-1]

        return Many(call, count)

    def sdk(self, door="grpc"):
        return self.enter_context(tensorpier.Client(self.urls[door]))

    def with_sdk(self, call, async_call=None):
        """`call(pier)` on each kind of client."""
        runner = self.enter_context(asyncio.Runner())
        pier = tensorpier.AsyncClient(self.urls["grpc"])
        self.callback(lambda: runner.run(pier.close()))
        return {
            SDK: partial(call, self.sdk()),
            SDK_HTTP: partial(call, self.sdk("http")),
            ASYNC: lambda: runner.get_loop().run_until_complete((async_call or call)(pier)),
        }

    def with_map(self, begin, item, output, count):
        """`begin(pier, items)` starts the map."""

        def call(pier):
            return deque(begin(pier, itertools.repeat(item, count)), 1)[0][output]

        return {MAP: Many(partial(call, self.sdk()), count), MAP_HTTP: Many(partial(call, self.sdk("http")), count)}

    def openai(self):
        return self.enter_context(openai.OpenAI(base_url=f"{self.urls['http']}/v1", api_key="none", max_retries=0))

    def command(self, *arguments):
        program = [Path(sys.executable).with_name("tensorpier"), *arguments, "--url", self.urls["grpc"]]
        return lambda: subprocess.run(program, input="", capture_output=True, text=True, check=True).stdout

    def command_on_files(self, *arguments, inputs, output):
        np.savez(given := self.folder / "inputs.npz", **inputs)
        run = self.command(*arguments, given, "--output", saved := self.folder / "outputs.npz")

        def call():
            run()
            with np.load(saved) as outputs:
                return outputs[output]

        return call

    def of_model(self, model, inputs, output, count):
        """Each interface that takes any model."""

        async def async_call(pier):
            return (await pier.infer(model, inputs))[output]

        return {
            **{interface: self.stock(interface, model, inputs, output) for interface in STOCK},
            **self.with_sdk(lambda pier: pier.infer(model, inputs)[output], async_call),
            **self.with_map(lambda pier, items: pier.map(model, items, progress=False), inputs, output, count),
            COMMAND: self.command_on_files("infer", model, inputs=inputs, output=output),
        }

    def of_op(self, op, inputs, params, output, count):
        """The op's first output, whose name is `output`."""

        async def async_call(pier):
            return (await pier.run_op(op, list(inputs.values()), params))[0]

        arrays = list(inputs.values())
        flags = [f"--param={name}={value}" for name, value in params.items()]
        return {
            **self.with_sdk(lambda pier: pier.run_op(op, arrays, params)[0], async_call),
            **self.with_map(lambda pier, items: pier.map_op(op, items, params, progress=False), arrays, 0, count),
            COMMAND: self.command_on_files("run-op", op, *flags, inputs=inputs, output=output),
        }
