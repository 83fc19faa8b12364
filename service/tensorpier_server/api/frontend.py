"""One front end: the HTTP, gRPC and local servers of one process."""

import asyncio

from tensorpier_server.api.grpc.server import GrpcServer
from tensorpier_server.api.http.handler import HttpHandler
from tensorpier_server.api.http.server import HttpServer
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.local.server import LocalServer
from tensorpier_server.api.ports import Ports
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.tensor_calls import TensorCalls
from tensorpier_server.api.tls import Tls
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine


class FrontEnd:
    """Serves the ports from the engine's process or, with proxies and `shared` ports, from one of its own."""

    def __init__(
        self, engine: Engine, admin: Admin, regions: Regions, ports: Ports, tls: Tls | None, shared: bool = False
    ) -> None:
        calls, passes = TensorCalls(engine), LocalPasses(engine.tally("local connections"))
        self._servers = (
            LocalServer(calls, passes),
            HttpServer(HttpHandler(engine, admin, regions, passes), ports.http, tls),
            GrpcServer(calls, admin, regions, passes, ports.addresses()[1], shared, tls),
        )

    async def open(self) -> None:
        await asyncio.gather(*(server.open() for server in self._servers))

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        await asyncio.gather(*(server.close(seconds) for server in self._servers))
