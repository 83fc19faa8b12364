"""HTTP for asyncio, on aiohttp. A timeout closes the connection, which tells the server to drop the work."""

import asyncio
import io
from functools import cached_property

import aiohttp

from tensorpier._calls import Endpoint, timed_out, unreachable
from tensorpier._http.messages import Reply, Request, base_url, checked_reply

_ONE_WRITE_BYTES = 1024 * 1024


class AsyncHttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._base = base_url(endpoint) + endpoint.path

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, because it belongs to the running loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=256),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=["accept-encoding", "content-type"],
        )

    async def send(self, request: Request, timeout: float | None) -> Reply:
        body = io.BytesIO(request.body) if request.body and len(request.body) > _ONE_WRITE_BYTES else request.body
        url, headers = self._base + request.path, request.headers(self._endpoint)
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(request.method, url, data=body, headers=headers, allow_redirects=False) as reply,
            ):
                return checked_reply(reply.status, reply.headers, await reply.read())
        except TimeoutError:
            raise timed_out() from None
        except aiohttp.ClientError as failure:
            raise unreachable(self._endpoint.address, failure) from None

    async def close(self) -> None:
        await self._session.close()
