"""A spoiled image or audio file is refused with a reason, or is decoded within its limits."""

import numpy as np
import pytest

from tensorpier_server.backends.transformers.pipeline_tasks.audio_files import decode_audio
from tensorpier_server.backends.transformers.pipeline_tasks.base import Row
from tensorpier_server.backends.transformers.pipeline_tasks.image_files import decode_image
from tests.fuzz.mutations import fuzz, mutate_bytes
from tests.support import media

MOST_PIXELS, MOST_SECONDS = 2**16, 2
CODECS = {"wav": "pcm_s16le", "mp3": "libmp3lame", "flac": "flac", "ogg": "libopus", "ipod": "aac", "webm": "libopus"}


def spoiled(random, files):
    """Half of the changes go to the start, where the headers are."""
    file = random.choice(files)
    head = random.choice([128, len(file)])
    return Row(mutate_bytes(random, file[:head]) + file[head:], "file")


@pytest.mark.filterwarnings("ignore:::PIL")
def test_images():
    small = media.photo().resize((12, 8))
    files = [media.image_file(small, kind) for kind in ("GIF", "BMP")]
    files += [media.image_file(small, kind, orientation=6) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")]

    def check(row):
        sizes = []
        image = decode_image(row, MOST_PIXELS, lambda _, *size: sizes.append(size))
        assert image.mode == "RGB"
        assert 0 < image.width * image.height <= MOST_PIXELS
        assert [sorted(image.size)] == list(map(sorted, sizes))

    fuzz(lambda random: spoiled(random, files), check, inputs=1500)


def test_audio():
    files = [media.audio_file(media.speech()[8000:11000], kind, codec) for kind, codec in CODECS.items()]

    def check(row):
        samples = decode_audio(row, media.RATE, MOST_SECONDS)
        assert (samples.dtype, samples.ndim) == (np.float32, 1)
        assert 0 < len(samples) <= MOST_SECONDS * media.RATE + 1
        assert np.isfinite(samples).all()

    fuzz(lambda random: spoiled(random, files), check, inputs=500)
