"""Which devices of each type are here, and why a type has none."""

import re
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tensorpier_server.devices.device_types import (
    ACCELERATORS,
    CPU,
    NVIDIA,
    ROCM,
    DeviceType,
    vendor_of_build,
    vendor_of_cuda_device,
)
from tensorpier_server.devices.probe import Sighting, probe

_NO_TORCH = "torch is not installed"
_CPU_ONLY = re.compile(r"^__version__ = .*\+cpu", re.MULTILINE)


class Card(NamedTuple):
    """One accelerator that torch can use."""

    kind: DeviceType
    ordinal: int  # torch's
    model: str
    memory: int

    @property
    def name(self) -> str:
        return f"{self.kind.name}:{self.ordinal}"

    @property
    def torch_device(self) -> str:
        return f"{self.kind.torch_type}:{self.ordinal}"


class Finding(NamedTuple):
    """The survey's result for one device type: its cards, or why there are none."""

    kind: DeviceType
    cards: Sequence[Card] = ()
    reason: str = ""  # why there are none
    suspect: bool = False  # there are none, though a plug-in, a driver or a device is here


def survey(kinds: Sequence[DeviceType] = ACCELERATORS) -> list[Finding]:
    """Looks for devices of these types. The first call takes seconds, as it runs their probes, side by side."""
    for kind in kinds:
        if not _missing_module(kind):
            probe(kind.torch_type, kind.plugin)
    return [_with_driver(_find(kind)) for kind in kinds]


def quick_survey() -> list[Finding]:
    """Like `survey`, but without a probe if torch is a CPU-only build and no plug-in could add to it."""
    if any(kind.plugin and _locate(kind.plugin) for kind in ACCELERATORS) or not _torch_is_cpu_only():
        return survey()
    return [
        _with_driver(Finding(kind, reason=_missing_module(kind) or "torch is built for the CPU alone"))
        for kind in ACCELERATORS
    ]


def why_no_torch() -> str:
    """Why torch cannot be imported. Empty if it can."""
    return _missing_module(CPU) or probe(CPU.torch_type, None).result().failure


def torch_version() -> str:
    """torch's version, from the survey's probe. Empty if torch does not import."""
    return "" if _missing_module(CPU) else _plain_cuda().version


def _plain_cuda() -> Sighting:
    return probe(NVIDIA.torch_type, None).result()


def _locate(module: str) -> ModuleSpec | None:
    try:
        return find_spec(module)
    except ImportError:  # an import hook bars it
        return None


def _torch_is_cpu_only() -> bool:
    spec = _locate("torch")
    files = [Path(folder, "version.py") for folder in (spec.submodule_search_locations if spec else None) or ()]
    return any(file.is_file() and _CPU_ONLY.search(file.read_text()) for file in files)


def _missing_module(kind: DeviceType) -> str:
    if kind.plugin and not _locate(kind.plugin):
        return f"the plug-in {kind.plugin} is not installed"
    return "" if _locate("torch") else _NO_TORCH


def _find(kind: DeviceType) -> Finding:
    if reason := _missing_module(kind):
        return Finding(kind, reason=reason, suspect=bool(kind.plugin and _locate(kind.plugin)))
    seen = probe(kind.torch_type, kind.plugin).result()
    if seen.failure:
        return Finding(kind, reason=seen.failure, suspect=True)
    cards = [Card(kind, ordinal, *card) for ordinal, card in enumerate(seen.cards)]
    return _through_plugin(kind, cards) if kind.plugin else _among_cuda_vendors(kind, cards, seen)


def _through_plugin(kind: DeviceType, cards: list[Card]) -> Finding:
    if cards and kind.torch_type == NVIDIA.torch_type:
        # Another vendor's device does not become this one's because the plug-in is installed too.
        plain = _plain_cuda()
        others = {model for model, _ in plain.cards if vendor_of_cuda_device(model, plain.version, plain.attributes)}
        cards = [card for card in cards if card.model not in others]
    if cards:
        return Finding(kind, cards)
    return Finding(kind, reason=f"{kind.plugin} is installed, but finds no device of this type", suspect=True)


def _among_cuda_vendors(kind: DeviceType, cards: list[Card], seen: Sighting) -> Finding:
    vendors = {card.model: vendor_of_cuda_device(card.model, seen.version, seen.attributes) for card in cards}
    if own := [card for card in cards if vendors[card.model] is kind]:
        return Finding(kind, own)
    if not cards:
        built_for = vendor_of_build(seen.version, seen.attributes)
        why = "is built for the CPU alone" if "+cpu" in seen.version else "finds no cuda device"
        return Finding(kind, reason=f"torch {seen.version} {why}", suspect=built_for is kind)
    unknown = "AMD ROCm, not one of the types" if ROCM in seen.attributes else "an unknown vendor"
    listed = ", ".join(f"{model} ({vendor.name if vendor else unknown})" for model, vendor in vendors.items())
    return Finding(kind, reason=f"torch's cuda devices are {listed}", suspect=not any(vendors.values()))


def _with_driver(finding: Finding) -> Finding:
    driver = finding.kind.driver_file
    if finding.cards or driver is None or not Path(driver).exists():
        return finding
    return finding._replace(reason=f"{finding.reason}, though {driver} exists", suspect=True)
