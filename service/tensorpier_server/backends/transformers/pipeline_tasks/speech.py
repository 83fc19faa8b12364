"""Speech to text, with Whisper, other encoder-decoder models, and CTC models such as wav2vec2."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
import transformers
from msgspec import Meta
from numpy.typing import NDArray
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.backends.transformers.checkpoint import Checkpoint, reading
from tensorpier_server.backends.transformers.pipeline_tasks.audio_files import decode_audio
from tensorpier_server.backends.transformers.pipeline_tasks.base import Parameters, Row
from tensorpier_server.backends.transformers.pipeline_tasks.pace import Pace

MAX_SECONDS = 1800
_BYTES_PER_SAMPLE = 40  # of the samples and their spectrogram
_WINDOW_SECONDS = 30
_GROUP_CLIPS = 8  # on an accelerator; a CPU is no faster for it
_WHISPER_PROMPT_TOKENS = 4
_MAX_WINDOW_TOKENS = 448  # for an encoder-decoder model that states no limit


class SpeechParameters(Parameters, frozen=True):
    """The parameters of a request for a transcription."""

    language: str | None = None
    num_beams: Annotated[int, Meta(ge=1, le=8)] | None = None


class SpeechToText:
    """The whole text of each recording. Whisper's short ones may run together, as it pads each to one length anyway."""

    parameters = SpeechParameters

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._generates = bool(checkpoint.config.is_encoder_decoder)
        self._is_whisper = checkpoint.config.model_type == "whisper"
        self.model = checkpoint.model(
            transformers.AutoModelForSpeechSeq2Seq if self._generates else transformers.AutoModelForCTC
        )
        auto: Any = transformers.AutoFeatureExtractor
        with reading("its feature extractor"):
            extractor = auto.from_pretrained(checkpoint.folder, **checkpoint.reading)
        pipeline: Any = transformers.AutomaticSpeechRecognitionPipeline
        self._steps = pipeline(self.model, extractor, checkpoint.tokenizer(), device=checkpoint.torch_device)
        self._tokenizer_lock = threading.Lock()
        self._group_clips = _GROUP_CLIPS if checkpoint.device.is_accelerator else 1
        self._rate: int = extractor.sampling_rate
        self._max_seconds = min(MAX_SECONDS, checkpoint.device.run_memory // (_BYTES_PER_SAMPLE * self._rate))
        self._max_run_seconds = checkpoint.options.max_run_seconds
        decoder = self.model.config.get_text_config(decoder=True)
        positions = getattr(decoder, "max_target_positions", None) or getattr(decoder, "max_position_embeddings", None)
        self._max_tokens = min(positions or _MAX_WINDOW_TOKENS, _MAX_WINDOW_TOKENS)
        self.reported: Mapping[str, str] = {"max_audio_seconds": str(self._max_seconds)}

    def answer(self, rows: Sequence[Row], parameters: SpeechParameters) -> Sequence[object]:
        search = self._search(parameters)
        texts: dict[int, str] = {}
        clips: dict[int, NDArray[np.float32]] = {}
        for position, row in enumerate(rows):
            samples = decode_audio(row, self._rate, self._max_seconds)
            if not self._is_whisper:
                texts[position] = self._in_chunks(row, samples, search)
            elif len(samples) > self._steps.feature_extractor.n_samples:
                texts[position] = self._by_timestamps(row, samples, search)
            else:
                clips[position] = samples
            if clips and (len(clips) == self._group_clips or position == len(rows) - 1):
                for (place, clip), text in zip(clips.items(), self._clips(list(clips.values()), search), strict=True):
                    texts[place] = self._by_timestamps(rows[place], clip, search) if text is None else text
                clips = {}
        return [texts[position] for position in range(len(rows))]

    def _search(self, parameters: SpeechParameters) -> dict[str, Any]:
        """Arguments of `generate`."""
        search: dict[str, Any] = {"max_length": self._max_tokens} if self._generates else {}
        if parameters.num_beams is not None:
            if not self._generates:
                raise Cause.BAD_REQUEST.error("the model is a CTC model, which has no parameter 'num_beams'")
            search["num_beams"] = parameters.num_beams
        if (language := parameters.language) is None:
            return search
        if not self._is_whisper:
            raise Cause.BAD_REQUEST.error("the model cannot be told a language, so leave out the parameter 'language'")
        config = self.model.generation_config
        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().replace("_", "-").partition("-")[0])
        if not getattr(config, "is_multilingual", True):
            if code != "en":
                raise Cause.BAD_REQUEST.error(f"the model knows only English, and the language is {quoted(language)}")
            return search
        if f"<|{code}|>" not in getattr(config, "lang_to_id", {}):
            raise Cause.BAD_REQUEST.error(f"the model has no language {quoted(language)}; give a code such as 'en'")
        return {**search, "language": code}

    def _clips(self, clips: list[NDArray[np.float32]], search: dict[str, Any]) -> list[str | None]:
        """None for a clip whose text is more than Whisper can write at once."""
        each = [next(self._steps.preprocess(clip)) for clip in clips]
        inputs = {name: torch.cat([one[name] for one in each]) for name in ("input_features", "attention_mask")}
        outputs = self._steps.forward({**inputs, "is_last": True}, **search)
        room, pad = self._max_tokens - _WHISPER_PROMPT_TOKENS, self.model.generation_config.pad_token_id
        return [
            self._text([{"tokens": tokens}]) if (tokens != pad).sum() < room else None
            for tokens in outputs["tokens"].split(1)
        ]

    def _by_timestamps(self, row: Row, samples: NDArray[np.float32], search: dict[str, Any]) -> str:
        """Whisper's own way with long audio: each window starts where the last one's text ended."""
        pace = self._pace(row, samples)
        outputs = self._steps.forward(
            next(self._steps.preprocess(samples)),
            return_timestamps=True,
            monitor_progress=lambda frames: pace(float(frames[0, 0] / frames[0, 1])),
            **search,
        )
        return self._text([outputs], return_timestamps=True)

    def _in_chunks(self, row: Row, samples: NDArray[np.float32], search: dict[str, Any]) -> str:
        """Long audio is cut into chunks that overlap, as attention over all of it would not fit in memory."""
        is_long = len(samples) > _WINDOW_SECONDS * self._rate
        pace, outputs, done = self._pace(row, samples), [], 0
        for chunk in self._steps.preprocess(samples, chunk_length_s=_WINDOW_SECONDS if is_long else 0):
            pace(done / len(samples))
            length, left, right = chunk.get("stride", (0, 0, 0))
            done += length - left - right
            outputs.append(self._steps.forward(chunk, **search))
            if self._generates and outputs[-1]["tokens"].shape[-1] >= self._max_tokens:
                raise row.refusal(f"has more text in one piece than the model's limit of {self._max_tokens} tokens")
        return self._text(outputs)

    def _pace(self, row: Row, samples: NDArray[np.float32]) -> Callable[[float], None]:
        return Pace(row, len(samples) / self._rate, self._max_run_seconds).check

    def _text(self, outputs: list[Any], **options: bool) -> str:
        with self._tokenizer_lock:
            return str(self._steps.postprocess(outputs, **options)["text"])
