"""A keyed server whose process cannot pass a cap on memory, and a tenant that keeps calling it."""

import contextlib
import re
import resource
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from tensorpier.protocol import inference_pb
from tests.support import onnx_models
from tests.support.keyed_server import MIB, KeyedServer, key_of
from tests.support.server import COMMAND, Server, wait_until

ROOM = 640 * MIB  # above what the server holds once it has started
MAX_REQUEST = 32 * MIB
SETTINGS = {
    "max_request": MAX_REQUEST,
    "max_response": 64 * MIB,
    "max_bytes_in_flight": 128 * MIB,
    "run_memory": 256 * MIB,
}
TENANTS = {"rude": {"upload": True}, "polite": {}}
RUDE = (("authorization", f"Bearer {key_of('rude')}"),)
INFER = "/inference.GRPCInferenceService/ModelInfer"
HEALTH = "/grpc.health.v1.Health/Check"


def memory(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


class _UnderUlimit(Server):
    def __init__(self, *arguments):
        super().__init__(*arguments, command=("sh", "-c", f'ulimit {self.descriptors} && exec "$@"', "sh", *COMMAND))


class CappedServer(KeyedServer, _UnderUlimit):
    """The cap is RLIMIT_DATA, which also counts threads' stacks. Without `authority` there is no TLS."""

    def __init__(self, folder, authority=None, descriptors="-Sn 1024", **settings):
        for name, built in {"double": onnx_models.scale(2), "fill": onnx_models.fill()}.items():
            onnx_models.save(built, folder / "models" / f"{name}.onnx")
        self.authority, self.descriptors = authority, descriptors
        if authority:
            self.client_context = ssl.create_default_context(cafile=authority.ca_file)
            settings |= dict(zip(("tls_cert", "tls_key"), authority.server(), strict=True))
        super().__init__(folder, TENANTS, models=folder / "models", **SETTINGS | settings)
        pids = self.process.pid, *(frontend.pid for frontend in self.frontends())
        self.resident_at_start = {pid: memory(pid, "VmRSS") for pid in pids}
        for pid in (*pids, self.worker().pid):
            resource.prlimit(pid, resource.RLIMIT_DATA, (memory(pid, "VmData") + ROOM,) * 2)

    def growth(self):
        """The peak of its resident memory, less what it began with. Of several processes, the one that grew most."""
        return max(memory(pid, "VmHWM") - at_start for pid, at_start in self.resident_at_start.items())

    def tenant(self, name, /, door="grpc", **options):
        options = {"retries": 0, "shared_memory": False, **options}
        return super().tenant(name, door, **options, **({"ca_file": self.authority.ca_file} if self.authority else {}))

    def url(self, door):
        return f"{door}{'s' if self.authority else ''}://{self.address(door)}"

    def connect(self, door, first=b""):
        connection = socket.create_connection(("127.0.0.1", self.ports[door]), timeout=90)
        connection.sendall(first)
        return connection

    def channel(self, *options):
        own = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        return grpc.insecure_channel(self.address("grpc"), [*own, *options])

    def grpc_refusal(self, method, wire, metadata=RUDE, **options):
        """The code, the ODLA status and the text."""
        with self.channel() as channel:
            return refusal_of(channel.unary_unary(method).future(wire, metadata=metadata, timeout=120, **options))

    @contextlib.contextmanager
    def serving_another(self):
        """Through both doors, before, during and after. Every answer is checked, and no call may be refused."""
        stop, calls = threading.Event(), {"http": 0, "grpc": 0}

        def keep_calling(door):
            with self.tenant("polite", door) as pier:
                while not stop.wait(0.02):
                    sent = np.arange(8, dtype=np.float32)[None] + calls[door]
                    np.testing.assert_array_equal(pier.infer("double", {"x": sent})["y"], 2 * sent)
                    calls[door] += 1

        def wait_for_answers():
            before = dict(calls)
            wait_until(lambda: all(calls[door] > before[door] for door in calls) or any(c.done() for c in callers))

        with ThreadPoolExecutor(2) as pool:
            callers = [pool.submit(keep_calling, door) for door in calls]
            try:
                wait_for_answers()
                yield wait_for_answers
                wait_for_answers()
            finally:
                stop.set()
        for caller in callers:
            caller.result()
        assert self.growth() < ROOM
        assert "Traceback" not in self.log()


def refusal_of(call):
    assert call.exception() is not None
    return call.code().name, dict(call.trailing_metadata()).get("odla-status"), call.details()


def head(*lines, path="/v2/models/double/infer", key="rude"):
    authorization = [f"Authorization: Bearer {key_of(key)}"] if key else []
    return "\r\n".join([f"POST {path} HTTP/1.1", *authorization, *lines, "", ""]).encode()


def infer_message(size):
    request = inference_pb.ModelInferRequest(model_name="double", raw_input_contents=[bytes(size)])
    request.inputs.add(name="x", datatype="FP32", shape=[1, size // 4])
    return request.SerializeToString()
