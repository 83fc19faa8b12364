"""What `auto` picks. It estimates and does not time, so a first call is quick and each call gives the same bits."""

from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.kernels.kernel import LANES
from tensorpier_server.ops.nn.conv import tiled
from tensorpier_server.ops.nn.conv.params import Layer
from tensorpier_server.ops.nn.conv.schemes import SCHEMES, SchemeName
from tensorpier_server.ops.nn.conv.scratch import rounded_up


def fastest_scheme(layer: Layer) -> SchemeName | None:
    """None if no tiles beat the plain matrix product."""
    width = cpu_info().simd_width
    plane = rounded_up(layer.out_height * layer.out_width, LANES)
    taps = layer.channels * layer.kernel_height * layer.kernel_width
    cycles: dict[SchemeName | None, float] = {None: layer.batch * plane * taps * (layer.filters + 16) / 1.6 / width}
    for name, scheme in SCHEMES.items():
        if layer.stride_height == layer.stride_width == 1 and scheme.fits(layer.kernel_height, layer.kernel_width):
            tiling, size = tiled.tiling_for(layer, name, 1), tiled.kernels_bytes(layer, name)
            tiles = layer.batch * tiling.down * tiling.across
            vectors = scheme.products * tiles * (rounded_up(layer.channels, LANES) + layer.filters) / LANES
            cycles[name] = size / 4 * max(tiles / 1.5 / width, 1) + 20 * vectors + 100_000
            cycles[name] += 0 if tiled.would_keep_kernels(layer, name) else size / 4
    return min(cycles, key=cycles.__getitem__)


def suits_direct(layer: Layer) -> bool:
    return False
