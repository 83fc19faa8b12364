"""The entry point of the compiler's process. Its argument is a scratch folder, which holds a pickled `CompileJob`."""

import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

JOB, PACKAGE = "job", "model.pt2"


def _end_with_worker(scratch: Path) -> None:
    """stdin closes when the worker dies, or no longer wants the result. The group includes the C++ compiler."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    scratch = Path(sys.argv[1])
    threading.Thread(target=_end_with_worker, args=(scratch,), daemon=True).start()
    # Only now, since importing torch takes seconds.
    from tensorpier_server.backends.torch.compiler import compile_package
    from tensorpier_server.backends.torch.failures import first_line

    try:
        compile_package(pickle.loads((scratch / JOB).read_bytes()), scratch / PACKAGE)
    except Exception as failure:
        sys.exit(f"{type(failure).__name__}: {first_line(failure)}")


if __name__ == "__main__":
    main()
