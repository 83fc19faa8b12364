"""`/v1/audio/transcriptions`."""

from tensorpier.protocol import text
from tensorpier.protocol.errors import quoted
from tensorpier.protocol.text import Task
from tensorpier_server.api.http.exchange import SUCCESS, Reply, Request, header, json_reply
from tensorpier_server.api.http.openai.calls import ModelCall
from tensorpier_server.api.http.openai.documents import Transcription
from tensorpier_server.api.http.openai.errors import bad_field
from tensorpier_server.api.http.openai.fields import NO_EFFECT, missing, not_offered, unknown
from tensorpier_server.api.http.openai.forms import read_form
from tensorpier_server.engine.engine import Engine
from tensorpier_server.spec.tensors import string_array

_LONGEST_FIELD_BYTES = 1024
_PLAIN_TEXT = header("content-type", "text/plain; charset=utf-8")
# Each field that the server lacks, with the values that ask for nothing.
_LACKS = {
    "chunking_strategy": (b"auto",),
    "include": (),
    "keywords": (),
    "known_speaker_names": (),
    "known_speaker_references": (),
    "languages": (),
    "prompt": (),
    "stream": (b"false", b"False"),
    "temperature": (b"0", b"0.0"),
    "timestamp_granularities": (),
}


async def transcribe(engine: Engine, request: Request) -> Reply:
    form = await read_form(request)
    request.release_long_body()
    model, language, response_format = (_take(form, name) for name in ("model", "language", "response_format"))
    request.context.model = model
    if (audio := form.pop("file", None)) is None or not model:
        raise missing("file" if model else "model")
    if response_format not in ("", "json", "text"):
        raise bad_field(
            "response_format", f"the response_format {quoted(response_format)} is not supported; use json or text"
        )
    for key, value in form.items():
        if (name := key.partition("[")[0]) not in _LACKS and name not in NO_EFFECT:
            raise unknown(name)
        if name in _LACKS and value and value not in _LACKS[name]:
            raise not_offered(name)
    inputs, parameters = [(text.AUDIO, string_array([audio]))], {"language": language} if language else None
    response = await ModelCall.of(engine, request, Task.SPEECH_TO_TEXT, inputs, [text.TEXT_OUTPUT], parameters).infer()
    spoken: bytes = response.outputs[text.TEXT_OUTPUT][0].strip()  # Whisper starts with a space
    if response_format == "text":
        return Reply(200, _PLAIN_TEXT + SUCCESS, [spoken], len(spoken))
    return json_reply(Transcription(spoken.decode()))


def _take(form: dict[str, bytes], name: str) -> str:
    if len(value := form.pop(name, b"")) > _LONGEST_FIELD_BYTES:
        raise bad_field(name, f"the field {name!r} is over {_LONGEST_FIELD_BYTES} bytes")
    return value.decode(errors="replace")
