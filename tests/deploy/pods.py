"""Renders the chart, and does a kubelet's part: starts a container's command with its variables and volumes."""

import base64
import re
import socketserver
import struct
import threading
from contextlib import contextmanager
from ipaddress import IPv4Address

import yaml

from tests.deploy.programs import DEPLOY, Program, run
from tests.support.server import COMMAND

CHART = DEPLOY / "helm/tensorpier"
# What Kubernetes sets for Services named tensorpier, tensorpier-http and tensorpier-grpc.
SERVICE_LINKS = {
    f"{service}_{name}": value
    for service in ("TENSORPIER", "TENSORPIER_HTTP", "TENSORPIER_GRPC")
    for name, value in {
        "PORT": "tcp://127.0.0.1:8000",
        "PORT_8000_TCP": "tcp://127.0.0.1:8000",
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": "8000",
    }.items()
}


def render(values, release="tensorpier"):
    """The objects, by kind and name."""
    text = run("helm", "template", release, CHART, "--namespace=team", "--values=-", input=yaml.safe_dump(values))
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def secret(**entries):
    return {"data": {name: base64.b64encode(text.encode()).decode() for name, text in entries.items()}}


def _files_of(volume, objects):
    if "configMap" in volume:
        return objects["ConfigMap", volume["configMap"]["name"]]["data"]
    if "secret" in volume:
        data = objects["Secret", volume["secret"]["secretName"]]["data"]
        items = volume["secret"].get("items", [{"key": name, "path": name} for name in data])
        return {item["path"]: base64.b64decode(data[item["key"]]).decode() for item in items}
    assert "emptyDir" in volume
    return {}


def start_pod(spec, objects, root, host, *, ports=(8000, 8001), env=None, edit=lambda text: text):
    """Each mount lies under `root`, and the paths in its arguments, variables and files are changed to match."""
    (container,) = spec["containers"]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
    mounted = re.compile(rf"(?<![\w/])({'|'.join(mounts)})\b")

    def localised(text):
        return edit(mounted.sub(rf"{root}\1", text).replace("0.0.0.0", host))

    for path, mount in mounts.items():
        folder, volume = root / path.lstrip("/"), volumes[mount["name"]]
        folder.parent.mkdir(parents=True, exist_ok=True)
        if "hostPath" in volume:
            folder.symlink_to(f"{volume['hostPath']['path']}/{mount.get('subPath', '')}")
            continue
        folder.mkdir()
        for name, text in _files_of(volume, objects).items():
            (folder / name).write_text(localised(text))
    command = [*map(localised, container.get("command", []))] or COMMAND
    arguments = map(localised, container.get("args", []))
    variables = {each["name"]: localised(each["value"]) for each in container.get("env", [])}
    return Program([*command, *arguments], host, *ports, env=SERVICE_LINKS | variables | (env or {}))


@contextmanager
def cluster_dns(hosts):
    """Answers from this dict of names and addresses, as it is at the time. Gives its own address."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, connection = self.request
            labels, at = [], 12
            while length := query[at]:
                labels.append(query[at + 1 : at + 1 + length].decode())
                at += 1 + length
            question, address = query[12 : at + 5], hosts.get(".".join(labels))
            answer = b""
            if address and question[-4:-2] == b"\0\1":  # it asks for an IPv4 address
                answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + IPv4Address(address).packed
            head = query[:2] + struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)
            connection.sendto(head + question + answer, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{serving.server_address[1]}"
        finally:
            serving.shutdown()
