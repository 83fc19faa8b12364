"""Decodes a client's audio file with FFmpeg's libraries."""

import io
import itertools
from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.transformers.pipeline_tasks import interrupts
from tensorpier_server.backends.transformers.pipeline_tasks.base import Row

_PCM = ("u8", "s16le", "s16be", "s24le", "s24be", "s32le", "f32le", "f64le", "alaw", "mulaw")
_DECODERS = (
    *("mp3float", "flac", "vorbis", "opus", "libopus", "aac", "alac", "adpcm_ms", "adpcm_ima_wav"),
    *(f"pcm_{kind}" for kind in _PCM),
)
# Other demuxers read playlists, which name files and URLs. And to probe a file, FFmpeg would decode its video.
_ONLY = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,matroska",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_DECODERS),
}
_RATES = range(4_000, 384_001)
_MOST_CHANNELS = 8
_LEAST_SECONDS = 0.1
# Tags and the joints of MP3 files look like damaged frames, which every player skips.
_MOST_SKIPPED_MP3_FRAMES = 8


def decode_audio(row: Row, rate: int, max_seconds: float) -> NDArray[np.float32]:
    """Its first audio stream, in mono at this `rate`."""
    try:
        container = av.open(io.BytesIO(row.content), "r", container_options=dict(_ONLY), metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise row.refusal(
            "is not a readable audio file (wav, mp3, flac, ogg, m4a, webm); "
            "send the file's own bytes, not a URL, a path or base64"
        ) from None
    with container:
        try:
            pieces = list(_resampled(_frames(row, container, max_seconds), rate))
        except (av.FFmpegError, OSError, ValueError) as failure:
            raise row.refusal(f"is a damaged audio file: {getattr(failure, 'strerror', None) or failure}") from None
    if (seconds := sum(map(len, pieces)) / rate) < _LEAST_SECONDS:
        raise row.refusal(f"has {seconds:.3f} seconds of audio, and the least is {_LEAST_SECONDS}")
    if not np.isfinite(samples := np.concatenate(pieces)).all():
        raise row.refusal("has samples that are not finite")
    return samples


def _frames(row: Row, container: InputContainer, max_seconds: float) -> Iterator[av.AudioFrame]:
    """The seconds are counted as they are decoded, since a header's duration may be missing or wrong."""
    if not container.streams.audio:
        raise row.refusal("has no audio stream")
    stream, seconds, skipped = container.streams.audio[0], 0.0, 0
    if (codec := stream.codec_context.name if stream.codec_context else "unknown") not in _DECODERS:
        raise row.refusal(f"has audio in the codec {codec!r}, which is not decoded")
    for packet in container.demux(stream):
        interrupts.check()
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            if codec != "mp3float" or (skipped := skipped + 1) > _MOST_SKIPPED_MP3_FRAMES:
                raise
            continue
        for frame in frames:
            if frame.sample_rate not in _RATES or frame.layout.nb_channels > _MOST_CHANNELS:
                raise row.refusal(
                    f"has {frame.layout.nb_channels} channels at {frame.sample_rate} Hz; the limits are "
                    f"{_MOST_CHANNELS} channels, and {_RATES[0]} to {_RATES[-1]} Hz"
                )
            if (seconds := seconds + frame.samples / frame.sample_rate) > max_seconds + 1e-6:
                raise row.refusal(f"has more than the limit of {max_seconds:g} seconds of audio", Cause.TOO_LARGE)
            yield frame


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    """Files that were joined may change their form on the way, and a resampler takes only one."""
    for _, alike in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", "mono", rate)
        for frame in itertools.chain(alike, [None]):
            for piece in resampler.resample(frame):
                yield np.array(piece.to_ndarray()[0], np.float32)
