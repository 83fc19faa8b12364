"""The Python that a model runs on: the server's own, or one that the operator has named. All of it blocks."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from tensorpier.protocol.errors import Cause
from tensorpier_server.executor.instance_process import Interpreter
from tensorpier_server.registry.model_config import ModelConfig

_TRITONS_KEY, _TRITONS_FOLDER = "EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY"
# These would lead another Python to the server's packages.
_OWN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def named_in(config: ModelConfig) -> str:
    parameters = {} if config.message is None else config.message.parameters
    return config.settings.interpreter or (parameters[_TRITONS_KEY].string_value if _TRITONS_KEY in parameters else "")


def find(named: str, home: Path, unpacked: Path, threads: int) -> Interpreter:
    """`named` is a program, an environment's folder, or an archive of one, which is unpacked once into `unpacked`.

    `home` is the model's folder.
    """
    variables = dict.fromkeys(_THREAD_COUNTS, str(threads))
    variables |= {name: value for name, value in os.environ.items() if not name.upper().startswith("TENSORPIER_")}
    if not named:
        return Interpreter(sys.executable, variables)
    variables = {name: value for name, value in variables.items() if name not in _OWN_VARIABLES}
    path = Path(named.replace(_TRITONS_FOLDER, str(home))).expanduser()
    path = next((each for each in (home / path, path.absolute()) if each.exists()), Path(shutil.which(named) or path))
    if not path.exists():
        raise Cause.NOT_FOUND.error(f"its interpreter or environment {named} does not exist")
    if path.is_file() and tarfile.is_tarfile(path):
        path = _unpack(path, unpacked)
    if not path.is_dir():
        return Interpreter(str(path), variables)
    if (program := shutil.which("python", path=path / "bin") or shutil.which("python3", path=path / "bin")) is None:
        raise Cause.NOT_FOUND.error(f"its environment {named} has no bin/python")
    for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
        variables[name] = os.pathsep.join(filter(None, [str(path / folder), variables.get(name)]))
    return Interpreter(program, variables)


def _unpack(archive: Path, folder: Path) -> Path:
    if not folder.exists():
        partial = folder.with_suffix(".part")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            with tarfile.open(archive) as packed:
                packed.extractall(partial, filter="tar")
        except (tarfile.TarError, OSError, EOFError) as failure:
            raise Cause.BAD_REQUEST.error(f"its environment {archive.name} cannot be unpacked: {failure}") from None
        partial.rename(folder)
    return folder
