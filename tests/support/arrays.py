import numpy as np

from tensorpier import ElementType


def random_bits(element, shape, seed=0):
    """Arbitrary values of the type, NaN payloads and all."""
    random = np.random.default_rng(seed)
    count = int(np.prod(shape))
    if element is ElementType.BYTES:
        strings = [
            random.bytes(length) + "\U0010ff80é\0".encode()[: 2 * length] for length in random.integers(0, 5, count)
        ]
        return np.array(strings, object).reshape(shape)
    if element is ElementType.BOOL:
        return np.asarray(random.integers(0, 2, shape)).astype(bool)
    return np.frombuffer(random.bytes(count * element.dtype.itemsize), element.dtype).reshape(shape)


def assert_same_bits(got, sent):
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    assert got.tolist() == sent.tolist() if sent.dtype.hasobject else got.tobytes() == sent.tobytes()


def floats(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)
