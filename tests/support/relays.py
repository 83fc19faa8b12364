"""A TCP relay and a forward proxy on loopback, each of which leads to one port and records what its clients send."""

import base64
import contextlib
import re
import socket
import socketserver
import threading

from tensorpier._stops import hang_up


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes both ways, until `cut` drops the connections that are open."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.heard = bytearray()
        self.connections = 0
        self.source_ports = []  # of its own connections to the server
        self._port, self._sockets = port, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.cut()
        self.server_close()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            hang_up(each)

    def finish_request(self, client, _):
        self.connections += 1
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            self._sockets += [client, server]
            self.source_ports.append(server.getsockname()[1])
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (back := threading.Thread(target=_copy, args=(server, client, bytearray()))).start()
            try:
                self.pass_on(client, server)
            finally:
                hang_up(server)
                back.join()

    def pass_on(self, client, server):
        _copy(client, server, self.heard)


class ForwardProxy(Relay):
    """Takes CONNECT and requests with a whole URL, whatever host they name. `requests` has their first lines."""

    def __init__(self, port, credentials=None, refusal=None):
        super().__init__(port)
        self.requests = []
        self._authorization = credentials and b"Basic " + base64.b64encode(credentials.encode())
        self._refusal = refusal

    def pass_on(self, client, server):
        with client.makefile("rb") as incoming:
            while first := incoming.readline():
                lines = list(iter(lambda: incoming.readline().rstrip(), b""))
                self.heard += b"\n".join([first, *lines])
                self.requests.append(first.decode().removesuffix(" HTTP/1.1\r\n"))
                fields = {name.lower(): value for name, value in (line.split(b": ", 1) for line in lines)}
                body = incoming.read(int(fields.get(b"content-length", 0)))
                if code := (407 if fields.pop(b"proxy-authorization", None) != self._authorization else self._refusal):
                    client.sendall(b"HTTP/1.0 %d No\r\n\r\nNot through here" % code)
                    return
                if first.startswith(b"CONNECT "):
                    client.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
                    super().pass_on(client, server)
                    return
                head = re.sub(rb" http://[^/]+", b" ", first) + b"".join(
                    b"%b: %b\r\n" % each for each in fields.items()
                )
                server.sendall(head + b"\r\n" + body)


def _copy(source, destination, record):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            record += data
            destination.sendall(data)
    hang_up(destination)
