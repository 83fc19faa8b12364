import runpy
import subprocess
import sys

import pytest
from tritonclient.grpc import service_pb2

from tensorpier.protocol import inference_pb
from tests.support.server import ROOT


def test_the_compiled_messages_match_the_proto_files(tmp_path):
    generator = runpy.run_path(ROOT / "proto/generate.py")
    generator["generate"](tmp_path)
    fresh = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(fresh) == 3
    assert fresh == {name: (generator["PACKAGE"] / name).read_bytes() for name in fresh}, "run `make proto`"


def test_every_field_has_tritons_number_and_type():
    pending = list(inference_pb.DESCRIPTOR.message_types_by_name.values())
    while pending:
        ours = pending.pop()
        theirs = service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(ours.full_name)
        for field in ours.fields:
            twin = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (twin.number, twin.type, twin.is_repeated)
        pending += ours.nested_types


@pytest.mark.parametrize("other", ["tritonclient.grpc", "kserve"])
@pytest.mark.parametrize("ours_first", [True, False])
def test_stock_clients_import_beside_ours(server, other, ours_first):
    steps = [
        f"import tensorpier; print(tensorpier.Client({server.url('grpc')!r}).status()['ready'])",
        f"import {other}",
    ]
    program = "\n".join(steps if ours_first else reversed(steps))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
