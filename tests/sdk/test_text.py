"""`embed`, `rerank`, `generate` and `tensorpier chat`, against what OpenAI's routes give."""

import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest

import tensorpier
from tensorpier import _chat
from tests.support.either_client import KINDS, client_of
from tests.support.server import BIN, wait_until
from tests.support.text_server import CHAT, GREEDY, LONGEST, PROMPT, TEXTS

slow = pytest.mark.slow
OPTIONS = ["--max-tokens=12", "--temperature=0"]


@pytest.fixture(params=KINDS)
def either(text_server, door, request):
    with client_of(request.param, text_server.url(door), text_server.key) as pier:
        yield pier


@pytest.fixture
def env(text_server):
    return {**os.environ, "TENSORPIER_URL": text_server.url("grpc"), "TENSORPIER_KEY": text_server.key}


def post(server, path, **body):
    return server.http("POST", path, body).json()


def answer_to(server, messages):
    return post(server, "/v1/chat/completions", model="chat", messages=messages, **GREEDY)["choices"][0]["message"]


@slow
def test_embed_and_rerank(text_server, either):
    due = [each["embedding"] for each in post(text_server, "/v1/embeddings", model="embedder", input=TEXTS)["data"]]
    vectors = either.embed("embedder", iter(TEXTS))
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, due, atol=1e-5)
    np.testing.assert_allclose(either.embed("embedder", TEXTS[1]), vectors[1], atol=1e-5, strict=True)
    assert either.embed("embedder", ["Boats " * 200], dimensions=8, truncate=True).shape == (1, 8)
    assert either.embed("embedder", []).shape == (0, 32)
    results = post(text_server, "/v1/rerank", model="ranker", query=PROMPT, documents=TEXTS)["results"]
    scores = np.float32([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])
    np.testing.assert_allclose(either.rerank("ranker", PROMPT, TEXTS), scores, atol=1e-5, strict=True)


@slow
def test_many_texts_take_the_local_socket(text_server):
    texts = [TEXTS[0] * 3] * 2600
    with text_server.tenant("ada") as pier:
        vectors = pier.embed("embedder", texts)
        wait_until(lambda: re.search(r"\blocal '.*ODLA_SUCCESS", text_server.log()))
        np.testing.assert_allclose(vectors, np.tile(pier.embed("embedder", texts[0]), (len(texts), 1)), atol=1e-5)


@slow
def test_generate_yields_pieces_and_leaving_cancels(text_server, either):
    assert len(pieces := list(either.generate("chat", CHAT, **GREEDY))) > 1
    assert "".join(pieces) == answer_to(text_server, CHAT)["content"]
    due = post(text_server, "/v1/completions", model="chat", prompt=PROMPT, **GREEDY)["choices"][0]["text"]
    assert "".join(either.generate("chat", PROMPT, **GREEDY)) == due
    with pytest.raises(tensorpier.InvalidRequestError, match="max_token"):
        list(either.generate("chat", PROMPT, max_token=3))
    before = text_server.cancellations()
    for _ in either.generate("chat", PROMPT, max_tokens=LONGEST, ignore_eos=True):
        break
    text_server.wait_for_cancellation(before)


def test_bad_arguments_are_refused_before_anything_is_sent(pier):
    for words, call in [
        ("list of strings", lambda: pier.embed("m", [b"a"])),
        ("list of strings", lambda: pier.embed("m", {"a": "b"})),
        ("UTF-8", lambda: pier.embed("m", "\ud800")),
        ("one string", lambda: pier.rerank("m", ["q"], ["a"])),
        ("role and a content", lambda: pier.generate("m", ["a", "b"])),
        ("takes no n", lambda: pier.generate("m", "a", n=2)),
        ("JSON", lambda: pier.generate("m", "a", temperature=float("nan"))),
    ]:
        with pytest.raises(tensorpier.InvalidRequestError, match=words):
            call()


def test_a_models_text_cannot_drive_the_terminal():
    assert _chat.harmless("\x1b]52;c;a\x07\x9b2J\r\n\tü\x08") == "\\x1b]52;c;a\\x07\\x9b2J\n\tü\\x08"


@slow
def test_chat_answers_an_argument_and_piped_text(text_server, env):
    def chat(*arguments, piped):
        command = [BIN / "tensorpier", "chat", *arguments, *OPTIONS]
        return subprocess.run(command, input=piped, env=env, capture_output=True, text=True, check=True).stdout

    assert chat(piped=CHAT[0]["content"]) == _chat.harmless(answer_to(text_server, CHAT)["content"]) + "\n"
    both = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Sum up\n\nBoats"}]
    shown = chat("chat", "Sum", "up", "--system=Be brief", piped="Boats\n")
    assert shown == _chat.harmless(answer_to(text_server, both)["content"]) + "\n"


class Terminal:
    """`tensorpier chat`, whose input is a terminal."""

    def __init__(self, env, *arguments):
        self._keys, terminal = pty.openpty()
        command = [BIN / "tensorpier", "chat", "chat", *arguments]
        self.process = subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, env=env)
        os.close(terminal)

    def __enter__(self):
        self.until_prompt()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        os.close(self._keys)

    def type(self, text):
        os.write(self._keys, text.encode())

    def until_prompt(self):
        shown = b""
        while not shown.endswith(b">>> "):
            piece = self.process.stdout.read1()
            assert piece, shown
            shown += piece
        return shown.removesuffix(b">>> ").decode()


@slow
def test_chat_keeps_its_history(text_server, env):
    history = []
    with Terminal(env, *OPTIONS) as terminal:
        for question in TEXTS[0], TEXTS[1], "/clear", TEXTS[1]:
            terminal.type(question + "\n")
            history = [] if question == "/clear" else [*history, {"role": "user", "content": question}]
            if history:
                history.append(answer_to(text_server, history))
            assert terminal.until_prompt() == (_chat.harmless(history[-1]["content"]) + "\n" if history else "")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


@slow
def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(text_server, env):
    before = text_server.cancellations()
    with Terminal(env, "--temperature=0", f"--max-tokens={LONGEST}") as terminal:
        terminal.type(CHAT[0]["content"] + "\n")
        terminal.process.stdout.read1()
        terminal.process.send_signal(signal.SIGINT)
        terminal.until_prompt()
        text_server.wait_for_cancellation(before)
        terminal.type("/exit\n")
        assert terminal.process.wait(60) == 0
