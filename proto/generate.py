"""Compile the .proto files into the descriptor set and type stubs of `tensorpier.protocol`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROTO = Path(__file__).parent
PACKAGE = PROTO.parent / "clients/python/tensorpier/protocol"
SOURCES = ["inference/inference.proto", "tensorpier/v1/accelerator.proto"]


def generate(destination: Path) -> None:
    with tempfile.TemporaryDirectory() as stubs:
        outputs = [f"--descriptor_set_out={destination / 'descriptors.binpb'}", f"--pyi_out={stubs}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *outputs, *SOURCES], check=True)
        for stub in Path(stubs).rglob("*.pyi"):
            shutil.copy(stub, destination / stub.name.replace("_pb2", "_pb"))


if __name__ == "__main__":
    generate(PACKAGE)
