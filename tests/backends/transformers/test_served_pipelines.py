"""Real models by name on a real server, called as clients call them."""

import json

import numpy as np
import openai
import pytest
import tritonclient.http

from tensorpier import InvalidRequestError
from tests.support import media
from tests.support.server import Server

pytestmark = pytest.mark.slow

MODELS = {
    "resnet": "microsoft/resnet-50",
    "detr": "facebook/detr-resnet-50",
    "ner": "dslim/bert-base-NER",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}


@pytest.fixture(scope="module")
def served():
    with Server(*(f"--model={name}=hf://{source}" for name, source in MODELS.items())) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def pier(served, request):
    with served.client(request.param) as client:
        yield client


def test_texts_are_tagged_and_translated(pier):
    texts = {"text_input": ["I live in Berlin.", "Good morning."]}
    found, nothing = pier.infer("ner", texts, parameters={"aggregation_strategy": "simple"})["result"]
    assert [(each["entity_group"], each["start"], each["end"]) for each in json.loads(found)] == [("LOC", 10, 16)]
    assert json.loads(nothing) == []
    translated = pier.infer("t5", texts, parameters={"target_language": "de"})["text_output"]
    assert translated.tolist() == [b"Ich lebe in Berlin.", b"Guten Morgen."]
    with pytest.raises(InvalidRequestError, match="no parameter 'top_k'"):
        pier.infer("ner", texts, parameters={"top_k": 1})


def test_a_damaged_file_fails_only_its_own_request(pier, threads):
    whole = media.image_file(media.photo(), "JPEG")

    def classify(file):
        try:
            return json.loads(pier.infer("resnet", {"image": [file]}, parameters={"top_k": 1})["result"][0])[0]["label"]
        except InvalidRequestError as failure:
            return str(failure)

    answers = list(threads.map(classify, [whole, whole, whole[:5000], whole, whole, whole]))
    assert "damaged image file" in answers.pop(2)
    assert answers == ["espresso"] * 5


def test_tritonclient_sends_an_image(served):
    image = tritonclient.http.InferInput("image", [1], "BYTES")
    image.set_data_from_numpy(np.array([media.image_file(media.photo(), "PNG")], object))
    with tritonclient.http.InferenceServerClient(served.url("http").removeprefix("http://")) as client:
        (found,) = client.infer("detr", [image], parameters={"threshold": 0.9}).as_numpy("result")
    assert {each["label"] for each in json.loads(found)} == {"cup", "spoon", "dining table"}


def test_the_openai_client_transcribes(served):
    with openai.OpenAI(base_url=f"{served.url('http')}/v1", api_key="none") as client:
        said = client.audio.transcriptions.create(model="whisper", file=media.SPEECH, language="en")
        assert said.text == said.text.strip()
        assert said.text.endswith("so we will walk to the harbor.")
        with pytest.raises(openai.BadRequestError, match="not a readable audio file"):
            client.audio.transcriptions.create(model="whisper", file=b"speech.ogg")
