"""The script that an instance starts as. Its arguments are the server's process id and five descriptors."""

import contextlib
import fcntl
import importlib.util
import os
import signal
import sys
from pathlib import Path

_F_SETSIG = 10


def _end_with_server(server: int, lifeline: int) -> None:
    """The kernel kills this process group, the model's children included, once the server's end of a pipe closes."""
    with contextlib.suppress(OSError):  # in a sandbox that lacks this, the `Link` does it
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if os.getppid() != server:
        sys.exit()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload that is sent by name reaches us too


def _import_our_package() -> None:
    """By its path, as the folder that holds it has packages that were built for the server's Python."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("tensorpier_server", here.parents[1] / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def main() -> None:
    server, *descriptors = map(int, sys.argv[1:])
    del sys.argv[1:]  # a model may parse them
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    _end_with_server(server, descriptors[0])
    if importlib.util.find_spec("numpy") is None:
        sys.exit(f"the interpreter {sys.executable} has no numpy, which a Python model needs")
    _import_our_package()
    from tensorpier_server.backends.python.instance import serve

    serve(*descriptors[1:])


if __name__ == "__main__":
    main()
