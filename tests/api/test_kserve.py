import subprocess
import sys
from pathlib import Path


def test_kserves_clients_work_through_both_doors(server):
    script = Path(__file__).with_name("kserve_check.py")
    done = subprocess.run(
        [sys.executable, script, server.url("http"), server.address("grpc")], capture_output=True, text=True
    )
    assert done.stdout.endswith("kserve is satisfied\n"), done.stderr
