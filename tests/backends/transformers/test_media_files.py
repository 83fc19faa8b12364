"""The decoding of clients' image and audio files."""

import io
import random
import socket
import struct
import wave
import zlib

import numpy as np
import pytest
from PIL import Image

from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.transformers.pipeline_tasks.audio_files import decode_audio
from tensorpier_server.backends.transformers.pipeline_tasks.base import Row
from tensorpier_server.backends.transformers.pipeline_tasks.image_files import decode_image
from tests.support import media
from tests.support.pipelines import refusal

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(media.RATE) / media.RATE)).astype(np.float32)
AUDIO_KINDS = [
    ("wav", "pcm_s16le", 44_100, "stereo"),
    ("wav", "pcm_mulaw", 8_000, "mono"),
    ("mp3", "libmp3lame", 44_100, "stereo"),
    ("flac", "flac", 48_000, "mono"),
    ("ogg", "vorbis", 44_100, "stereo"),
    ("ogg", "libopus", 48_000, "mono"),
    ("ipod", "aac", 44_100, "stereo"),
    ("ipod", "alac", 44_100, "mono"),
    ("webm", "libopus", 48_000, "stereo"),
]
IMAGE_KINDS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]


def audio(content):
    return decode_audio(Row(content, "audio"), media.RATE, 3)


def image(content):
    return decode_image(Row(content, "image"), 10_000, lambda *_: None)


def red_left_half():
    picture = Image.new("RGB", (32, 16), "blue")
    picture.paste("red", (0, 0, 16, 16))
    return picture


@pytest.mark.parametrize("kind", AUDIO_KINDS, ids=str)
def test_audio_comes_in_mono_at_the_models_rate(kind):
    samples = audio(media.audio_file(TONE, *kind))
    assert len(samples) == pytest.approx(len(TONE), rel=0.05)
    assert np.abs(np.fft.rfft(samples, media.RATE)).argmax() == 440
    assert samples.std() == pytest.approx(TONE.std(), rel=0.1)


def test_mp3_files_that_were_joined_are_read_to_the_end():
    joined = b"".join(media.audio_file(TONE, "mp3", "libmp3lame", *form) for form in [(44_100, "stereo"), (22_050,)])
    assert len(audio(joined)) == pytest.approx(2 * len(TONE), rel=0.1)


def wav(rate, channels, frames):
    with wave.open(file := io.BytesIO(), "w") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(2 * channels * frames))
    return file.getvalue()


def test_audio_outside_the_limits_is_refused():
    assert len(audio(wav(8000, 1, 3 * 8000))) == 3 * media.RATE
    assert "limit of 3 seconds" in refusal(audio, wav(8000, 1, 3 * 8000 + 1), Cause.TOO_LARGE)
    assert "at 1 Hz" in refusal(audio, wav(1, 1, 1000))
    assert "40 channels" in refusal(audio, wav(8000, 40, 1000))
    assert "the least is 0.1" in refusal(audio, wav(8000, 1, 10))
    assert "not finite" in refusal(audio, media.audio_file(TONE * np.nan, "wav", "pcm_f32le"))
    assert "codec 'ac3'" in refusal(audio, media.audio_file(TONE, "matroska", "ac3", 48_000))


def test_a_playlist_a_path_or_a_url_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tone.wav").write_bytes(media.audio_file(TONE, "wav", "pcm_s16le"))
    red_left_half().save(tmp_path / "picture.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/tone.wav"
        playlists = [
            "ffconcat version 1.0\nfile tone.wav\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
        ]
        for content in ["", url, "tone.wav", "picture.png", *playlists]:
            assert "not a URL, a path" in refusal(audio, content.encode())
            assert "not a URL, a path" in refusal(image, content.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_an_image_comes_upright_and_in_rgb(kind):
    has_exif = kind not in ("GIF", "BMP")
    decoded = image(media.image_file(red_left_half(), kind, orientation=6 if has_exif else None))
    assert (decoded.mode, decoded.size) == ("RGB", (16, 32) if has_exif else (32, 16))
    assert decoded.getpixel((12, 2)) == pytest.approx((255, 0, 0), abs=20)


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = Image.fromarray(np.full((4, 4), 0x8000, np.uint16))
    assert image(media.image_file(grey, "PNG")).getpixel((0, 0)) == (128, 128, 128)
    assert "32-bit" in refusal(image, media.image_file(Image.new("F", (4, 4)), "TIFF"))


@pytest.mark.parametrize("side", [101, 100_000])
def test_a_vast_image_is_refused_by_its_header(side):
    small = media.image_file(red_left_half(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    claimed = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    assert "10000" in refusal(image, claimed, Cause.TOO_LARGE)


def test_a_cut_image_and_postscript_are_refused():
    whole = media.image_file(media.photo().resize((90, 60)), "JPEG")
    assert "damaged image file" in refusal(image, whole[: len(whole) // 2])
    assert "not an image file" in refusal(image, media.image_file(red_left_half(), "EPS"))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused_and_is_never_an_internal_error():
    chance, causes = random.Random(0), set()
    files = [(audio, media.audio_file(TONE[:4000], *kind)) for kind in AUDIO_KINDS]
    files += [(image, media.image_file(red_left_half(), kind)) for kind in IMAGE_KINDS]
    for decode, whole in files:
        for _ in range(30):
            content = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
            for _ in range(chance.randrange(6)):
                content[chance.randrange(min(len(content), chance.choice([64, 10**6])))] = chance.randrange(256)
            try:
                decode(bytes(content))
            except OdlaError as failure:
                causes.add(failure.cause)
    assert causes == {Cause.BAD_REQUEST, Cause.TOO_LARGE}
