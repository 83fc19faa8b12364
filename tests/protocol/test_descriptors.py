import os
import subprocess
import sys


def test_nested_messages_exist_in_pure_python_protobuf_too():
    code = "import tensorpier.protocol.inference_pb as p; print(p.ModelMetadataResponse.TensorMetadata(name='x').name)"
    env = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    assert subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stdout == "x\n"
