"""Image and audio files, as clients send them."""

import io
from functools import cache
from pathlib import Path

import av
import numpy as np
from PIL import ExifTags, Image

from tests.support.server import ROOT

RATE = 16_000
# espeak-ng saying "The weather is very nice today, so we will walk to the harbor."
SPEECH = Path(__file__).with_name("speech.ogg")


def photo():
    return Image.open(ROOT / "docs/detection.jpg").convert("RGB")


def image_file(image, kind, orientation=None):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation is None:
        image.save(file, kind)
    else:
        exif[ExifTags.Base.Orientation] = orientation
        image.save(file, kind, exif=exif)
    return file.getvalue()


@cache
def speech():
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(SPEECH) as container:
        frames = [piece for frame in container.decode(audio=0) for piece in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def audio_file(samples, kind, codec, rate=RATE, layout="mono", given_rate=RATE):
    """`samples` are mono, and are converted to the file's rate and layout."""
    file, frame = io.BytesIO(), av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = given_rate
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
