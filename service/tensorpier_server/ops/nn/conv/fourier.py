"""Convolution by FFT. A real tile needs half of its spectrum, and a complex product takes three real ones."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.nn.conv.scheme import ColumnGroup, Scheme

if TYPE_CHECKING:
    from tensorpier_server.ops.kernels.vector_code import Vector


class _Complex(NamedTuple):
    """None is a part that is known to be zero, and costs no instruction."""

    real: Vector | None
    imag: Vector | None = None

    def plus(self, factor: complex, other: _Complex) -> _Complex:
        return _Complex(
            _sum(self.real, (factor.real, other.real), (-factor.imag, other.imag)),
            _sum(self.imag, (factor.real, other.imag), (factor.imag, other.real)),
        )


class Fourier(Scheme):
    """A real row's spectrum is packed as its two real frequencies, and then the parts of the complex ones."""

    def __init__(self, side: int) -> None:
        self.side = side
        self._half = side // 2
        self.groups = [
            ColumnGroup(2, 1, 3 * self._half - 1, self._split_real, self._join_real),
            ColumnGroup(self._half - 1, 2, 3 * side, self._split_complex, self._join_complex),
        ]

    def fits(self, height: int, width: int) -> bool:
        return max(height, width) <= self.side

    def split_row(self, values: Sequence[Vector]) -> list[Vector]:
        spectrum = _fft([_Complex(value) for value in values], -1)
        return _parts([spectrum[0], spectrum[self._half], *spectrum[1 : self._half]])

    def join_row(self, values: Sequence[Vector]) -> list[Vector]:
        lower = [_Complex(*pair) for pair in zip(values[2::2], values[3::2], strict=True)]
        upper = [_Complex(real, imag * -1) for real, imag in zip(values[-2:1:-2], values[:2:-2], strict=True)]
        signal = _fft([_Complex(values[0]), *lower, _Complex(values[1]), *upper], 1)
        return _parts([_Complex(value.real) for value in signal])

    def kernel_matrix(self, height: int, width: int) -> Array:
        half, taps = self._half, np.eye(height * width).reshape(-1, height, width)
        # The inverse transform has both the scale and the conjugation that a correlation needs.
        spectra = np.fft.ifft2(taps, (self.side, self.side)).transpose(2, 1, 0)
        rows: list[Array] = []
        for column in (0, half, *range(1, half)):
            frequencies = spectra[column]
            if column in (0, half):
                rows += [frequencies[0].real, frequencies[half].real]
                frequencies = frequencies[1:half]
            for each in frequencies:
                rows += [each.real, each.imag - each.real, each.imag + each.real]
        return np.array(rows)

    def _split_real(self, columns: Sequence[Sequence[Vector]]) -> list[Vector]:
        packed = self.split_row(columns[0])
        return [*packed[:2], *_factors(packed[2:])]

    def _join_real(self, products: Sequence[Vector]) -> list[list[Vector]]:
        return [self.join_row([*products[:2], *_combined(products[2:])])]

    def _split_complex(self, columns: Sequence[Sequence[Vector]]) -> list[Vector]:
        return _factors(_parts(_fft([_Complex(*pair) for pair in zip(*columns, strict=True)], -1)))

    def _join_complex(self, products: Sequence[Vector]) -> list[list[Vector]]:
        parts = _combined(products)
        signal = _parts(_fft([_Complex(*pair) for pair in zip(parts[0::2], parts[1::2], strict=True)], 1))
        return [signal[0::2], signal[1::2]]


def _fft(values: Sequence[_Complex], sign: int) -> list[_Complex]:
    """Radix 2, unscaled. The compiler drops whatever the caller leaves unused."""
    if len(values) == 1:
        return list(values)
    evens, odds = _fft(values[0::2], sign), _fft(values[1::2], sign)
    twiddles = [cmath.exp(sign * 2j * cmath.pi * number / len(values)) for number in range(len(values))]
    return [even.plus(twiddle, odd) for even, twiddle, odd in zip(evens * 2, twiddles, odds * 2, strict=True)]


def _sum(total: Vector | None, *terms: tuple[float, Vector | None]) -> Vector | None:
    for weight, vector in terms:
        if vector is not None and abs(weight) > 1e-9:
            total = vector * weight if total is None else total + vector * weight
    return total


def _parts(values: Sequence[_Complex]) -> list[Vector]:
    return [part for value in values for part in value if part is not None]


def _factors(parts: Sequence[Vector]) -> list[Vector]:
    """For (a + bi)(c + di), these meet the kernel's c, d - c and d + c."""
    return [factor for a, b in zip(parts[0::2], parts[1::2], strict=True) for factor in (a + b, a, b)]


def _combined(products: Sequence[Vector]) -> list[Vector]:
    triples = zip(products[0::3], products[1::3], products[2::3], strict=True)
    return [part for shared, of_a, of_b in triples for part in (shared - of_b, shared + of_a)]
