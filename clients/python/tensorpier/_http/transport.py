"""Blocking HTTP, on urllib3. A timeout closes the connection, which tells the server to drop the work."""

import urllib3
from urllib3 import exceptions

from tensorpier._calls import Endpoint, timed_out, unreachable
from tensorpier._http.messages import Reply, Request, base_url, checked_reply

_IDLE_CONNECTIONS = 256


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._pool = urllib3.connection_from_url(base_url(endpoint), maxsize=_IDLE_CONNECTIONS, retries=False)

    def send(self, request: Request, timeout: float | None) -> Reply:
        try:
            response = self._pool.urlopen(
                request.method,
                self._endpoint.path + request.path,
                request.body,
                request.headers(self._endpoint),
                redirect=False,
                timeout=urllib3.Timeout(total=timeout),
            )
        except exceptions.ClosedPoolError:
            raise RuntimeError("the client is closed") from None
        except exceptions.HTTPError as failure:
            # urllib3 counts a refused connection among its timeouts.
            if isinstance(failure, exceptions.TimeoutError) and not isinstance(failure, exceptions.NewConnectionError):
                raise timed_out() from None
            raise unreachable(self._endpoint.address, failure.__cause__ or failure) from None
        return checked_reply(response.status, response.headers, response.data)

    def close(self) -> None:
        self._pool.close()
