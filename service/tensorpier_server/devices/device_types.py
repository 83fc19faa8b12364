"""InfiniCore's eleven device types, and how torch reaches each. No vendor's row has been checked on its hardware."""

import re
from collections.abc import Collection
from typing import NamedTuple

from tensorpier.protocol.statuses import InfiniDevice


class DeviceType(NamedTuple):
    """One vendor's kind of device: its name in torch, its plug-in, and the marks by which discovery knows it."""

    number: InfiniDevice
    torch_type: str
    plugin: str | None = None
    driver_file: str | None = None  # where this exists, the hardware is probably there
    # Several vendors ship a torch of their own that says `cuda`. These tell them apart, going by public code and logs.
    attributes: tuple[str, ...] = ()  # any of them, under `torch`
    version: str | None = None  # a pattern in the label of torch's version
    model: str | None = None  # a pattern in the device's name

    @property
    def name(self) -> str:
        return self.number.name.lower()


# Some drivers leave the maker out, as in A100-SXM4-40GB.
_NVIDIA_MODELS = r"nvidia|tesla|quadro|geforce|titan|^(grid|rtx|orin|xavier)|^g?[abhlv]\d{1,3}[gs]?\b"

CPU = DeviceType(InfiniDevice.CPU, "cpu")
NVIDIA = DeviceType(InfiniDevice.NVIDIA, "cuda", None, "/dev/nvidiactl", model=_NVIDIA_MODELS)
ACCELERATORS = (
    NVIDIA,
    DeviceType(InfiniDevice.CAMBRICON, "mlu", "torch_mlu", "/dev/cambricon_ctl"),
    DeviceType(InfiniDevice.ASCEND, "npu", "torch_npu", "/dev/davinci_manager"),
    DeviceType(InfiniDevice.METAX, "cuda", None, "/dev/mxcd", ("version.maca",), "metax|maca", r"metax|^mx[cn]\d"),
    DeviceType(InfiniDevice.MOORE, "musa", "torch_musa", "/dev/mtgpu.0"),
    DeviceType(InfiniDevice.ILUVATAR, "cuda", None, "/dev/iluvatar0", ("corex",), "corex", r"iluvatar|^(bi|mr)-v\d"),
    DeviceType(InfiniDevice.KUNLUN, "cuda", "torch_xmlir", "/dev/xpuctrl"),
    DeviceType(
        InfiniDevice.HYGON,
        "cuda",
        None,
        "/dev/mkfd",
        ("__hcu_version__", "version.__hcu_version__"),
        r"dtk|\bdas",
        r"hygon|\b[dh]cu\b|^(z100|k[15]00(?!\d)|bw\d*\b)",
    ),
    # InfiniCore builds this type with Denglin's toolkit.
    DeviceType(InfiniDevice.QY, "cuda", None, None, ("version.dl",), r"^dl\d", r"denglin|goldwasser|^(qy|ks\d)"),
    DeviceType(InfiniDevice.ALI, "cuda", None, "/dev/alixpu", (), "ppu", r"\bppu|zw810|t-head|alibaba"),
)
ROCM = "version.hip"
ATTRIBUTES = (ROCM, *(attribute for kind in ACCELERATORS for attribute in kind.attributes))

_OTHER_CUDA_VENDORS = [kind for kind in ACCELERATORS if kind.model and kind is not NVIDIA]


def vendor_of_build(version: str, attributes: Collection[str]) -> DeviceType | None:
    """The vendor that has marked this build of torch as its own, if any."""
    for kind in _OTHER_CUDA_VENDORS:
        if _matches(kind.version, version.partition("+")[2]) or any(name in attributes for name in kind.attributes):
            return kind
    return None


def vendor_of_cuda_device(model: str, version: str, attributes: Collection[str]) -> DeviceType | None:
    """The vendor of a device that torch calls `cuda`.

    NVIDIA is tried last, as the others imitate it, and is never assumed.
    """
    named = (kind for kind in _OTHER_CUDA_VENDORS if _matches(kind.model, model))
    if other := vendor_of_build(version, attributes) or next(named, None):
        return other
    return NVIDIA if _matches(NVIDIA.model, model) and ROCM not in attributes else None


def _matches(pattern: str | None, text: str) -> bool:
    return pattern is not None and re.search(pattern, text, re.IGNORECASE) is not None
