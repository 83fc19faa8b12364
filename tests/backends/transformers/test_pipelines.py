"""Real models in process, against transformers' own pipelines."""

import json
import sys
import threading
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tensorpier_server.spec.runners import Interrupt
from tests.support import media
from tests.support.pipelines import Pipeline, refusal

pytestmark = pytest.mark.slow

RESNET, DETR, NER = "microsoft/resnet-50", "facebook/detr-resnet-50", "dslim/bert-base-NER"
T5, WHISPER, WAV2VEC = "google-t5/t5-small", "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
TEXTS = ["My name is Wolfgang and I live in Berlin.", "Ada Lovelace met Babbage in London.", "", "http://a.test/Paris"]


def folder(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.txt", "*.model"]))


@pytest.fixture(scope="module")
def loaded():
    return cache(lambda name: Pipeline(folder(name)))


def reference(task, name):
    import transformers

    return transformers.pipeline(task, str(folder(name)), device="cpu")


def close_to(results):
    return [[{**each, "score": pytest.approx(each["score"], abs=1e-4)} for each in row] for row in results]


def test_images_are_classified_as_by_the_pipeline(loaded, tmp_path):
    photo = media.photo()
    files = [
        media.image_file(photo, "JPEG", orientation=6),
        media.image_file(photo.convert("L"), "PNG"),
        media.image_file(photo.convert("RGBA").crop((0, 0, 90, 300)), "WEBP"),
        *(media.image_file(photo.resize(size), "PNG") for size in [(1, 1), (3, 3), (40, 3)]),
    ]
    for number, file in enumerate(files):
        (tmp_path / str(number)).write_bytes(file)
    expected = reference("image-classification", RESNET)([str(tmp_path / str(at)) for at in range(6)], top_k=3)
    assert loaded(RESNET).results(files, top_k="3") == close_to(expected)


def test_an_image_that_a_resize_would_make_vast_or_empty_is_refused(loaded):
    thread = media.image_file(Image.new("RGB", (20_000, 1)), "PNG")
    assert "would make 1310720000" in refusal(loaded(RESNET), [thread], Cause.TOO_LARGE)
    assert "too narrow" in refusal(loaded(DETR), [thread])


def test_objects_are_found_without_timm_and_a_batch_mate_moves_no_box(loaded):
    photo = media.photo()
    wide = media.image_file(photo.crop((0, 0, photo.width, photo.width // 6)), "PNG")
    found, beside = loaded(DETR).results([media.image_file(photo, "PNG"), wide], threshold=0.9)
    # What the pipeline finds with timm's ResNet.
    assert [found] == close_to([json.loads(Path(__file__).with_name("detr_with_timm.json").read_text())])
    assert [beside] == loaded(DETR).results([wide], threshold=0.9)
    assert "timm" not in sys.modules


@pytest.mark.parametrize("strategy", ["none", "simple", "average"])
def test_entities_are_those_of_the_pipeline(loaded, strategy):
    expected = reference("token-classification", NER)(TEXTS, aggregation_strategy=strategy)
    assert expected[0]
    assert loaded(NER).results(TEXTS, aggregation_strategy=strategy) == close_to(expected)


def test_a_long_text_is_cut_only_on_request(loaded):
    assert "has 602 tokens, and the model takes 512" in refusal(loaded(NER), ["Berlin " * 600])
    assert "7000000 characters" in refusal(loaded(NER), ["Berlin " * 10**6])
    assert "not UTF-8" in refusal(loaded(NER), [b"\xff"])
    (cut,) = loaded(NER).results(["Berlin " * 10**6], truncate=True)
    assert 0 < max(each["index"] for each in cut) <= 510


@pytest.mark.parametrize(
    ("name", "parameters", "phrase"),
    [
        (RESNET, {"threshold": 0.5}, "no parameter 'threshold'; it takes top_k"),
        (RESNET, {"top_k": 0}, "'top_k': Expected `int` >= 1"),
        (DETR, {"threshold": float("nan")}, "'threshold'"),
        (NER, {"aggregation_strategy": "best"}, "'aggregation_strategy'"),
        (T5, {}, "en to de, en to fr, en to ro"),
        (T5, {"source_language": "de", "target_language": "en"}, "en to de"),
        (T5, {"target_language": "de", "max_tokens": 513}, "limit is 512"),
        (WHISPER, {"language": "klingon"}, "no language 'klingon'"),
        (WAV2VEC, {"language": "en"}, "'language'"),
        (WAV2VEC, {"num_beams": 2}, "'num_beams'"),
    ],
)
def test_bad_parameters_are_refused_by_name(loaded, name, parameters, phrase):
    assert phrase in refusal(loaded(name), ["text"], **parameters)


def test_translations_are_those_of_generate_with_the_configs_settings(loaded):
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder(T5))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder(T5))
    settings = dict(model.config.task_specific_params["translation_en_to_fr"])
    prefix, texts = settings.pop("prefix"), [*TEXTS[:2], "Good morning."]
    alone = [model.generate(**tokenizer(prefix + text, return_tensors="pt"), **settings)[0] for text in texts]
    expected = tokenizer.batch_decode(alone, skip_special_tokens=True)
    assert loaded(T5)([*texts, " "], target_language="fr") == [*expected, ""]
    assert loaded(T5)([prefix + texts[2], "translate English to German: Thank you."]) == [expected[2], "Vielen Dank."]


def test_a_translation_is_cut_only_on_request(loaded):
    asked = {"target_language": "de", "max_tokens": 3, "num_beams": 1}
    assert "more than 3 tokens (max_tokens)" in refusal(loaded(T5), TEXTS[:1], **asked)
    assert loaded(T5)(TEXTS[:1], truncate=True, **asked) == ["Mein Name ist"]


@pytest.mark.parametrize("name", [WHISPER, WAV2VEC])
def test_speech_is_transcribed_as_by_the_pipeline(name):
    clips = [media.speech(), media.speech()[: 2 * media.RATE]]
    pipeline = reference("automatic-speech-recognition", name)
    expected = [pipeline(clip)["text"] for clip in clips]
    assert "walk to the" in expected[0].lower()
    files = [media.audio_file(clip, "wav", "pcm_f32le") for clip in clips]
    assert Pipeline(folder(name), kind="nvidia")(files) == expected


def repeated_speech(seconds):
    """The clip at the start and at the end, with silence between."""
    samples, clip = np.zeros(seconds * media.RATE, np.float32), media.speech()
    samples[: len(clip)] = samples[-len(clip) :] = clip
    return media.audio_file(samples, "flac", "flac")


@pytest.mark.parametrize(("name", "parameters"), [(WHISPER, {"language": "en-US", "num_beams": 1}), (WAV2VEC, {})])
def test_long_audio_is_transcribed_whole(loaded, name, parameters):
    (text,) = loaded(name)([repeated_speech(36)], **parameters)
    assert text.lower().count("walk to the") == 2


def test_audio_that_cannot_be_done_in_time_is_refused_early():
    hurried = Pipeline(folder(WHISPER), max_run_seconds=0.001)
    assert "(max_run_seconds)" in refusal(hurried, [repeated_speech(100)], Cause.TOO_LARGE, num_beams=1, language="en")


class InterruptAfter(Interrupt):
    """It is requested once it has been read so many times."""

    def __init__(self, readings):
        self.left = readings

    @property
    def requested(self):
        self.left -= 1
        return self.left < 0


@pytest.mark.parametrize("name", [RESNET, DETR, NER, T5])
def test_a_run_stops_between_layers(loaded, name):
    row = media.image_file(media.photo(), "JPEG") if name in (RESNET, DETR) else "translate English to German: Yes."
    with pytest.raises(OdlaError, match="interrupted"):
        loaded(name)([row], interrupt := InterruptAfter(5))
    assert interrupt.left == -1


def test_both_lanes_may_use_one_runner_at_once(loaded, threads):
    ner, both = loaded(NER), threading.Barrier(2)
    expected = ner.results(TEXTS[:1])

    def lane(truncate):
        both.wait()
        for _ in range(5):
            assert ner.results(TEXTS[:1], truncate=truncate) == close_to(expected)
            if not truncate:
                assert "602 tokens" in refusal(ner, ["Berlin " * 600])

    list(threads.map(lane, (True, False)))
