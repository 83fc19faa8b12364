"""What the module of each kind of task returns from its `load(checkpoint, task)`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorpier_server.spec.runners import Runner
from tensorpier_server.spec.text import TextDescription


class Loaded(NamedTuple):
    """A Hugging Face model on its device."""

    runner: Runner
    text: TextDescription
    size: int  # bytes on the device, a decoder's pages included
    parameters: Mapping[str, str] = {}  # what its config reports of how it runs
    labels: Mapping[str, Sequence[str]] = {}  # by output
