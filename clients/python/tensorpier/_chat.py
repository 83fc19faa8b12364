"""`tensorpier chat`: a conversation with a model, whose answers are printed as they come."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence

from tensorpier._client import Client
from tensorpier._text import Sampling
from tensorpier.protocol.documents import PINNED
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.text import MESSAGES

_PROMPT = ">>> "
_CLEAR, _EXITS = "/clear", ("/exit", "/quit")
# All control characters but tab and newline. With these, a model could move the cursor or write to the clipboard.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    """A conversation, which is sent whole with each question."""

    def __init__(self, pier: Client, model: str, system: str | None, sampling: Sampling, timeout: float | None) -> None:
        self._pier, self._model, self._sampling, self._timeout = pier, model, sampling, timeout
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._history = self._opening

    def ask(self, question: str) -> None:
        """Print the answer. As much of it as was shown joins the history, even if it is interrupted."""
        messages, pieces = [*self._history, {"role": "user", "content": question}], []
        answer = self._pier.generate(self._model, messages, timeout=self._timeout, **self._sampling)
        try:
            with contextlib.closing(answer):
                for piece in answer:
                    pieces.append(piece)
                    print(harmless(piece), end="", flush=True)
        finally:
            if pieces:
                self._history = [*messages, {"role": "assistant", "content": "".join(pieces)}]
                print()

    def converse(self) -> None:
        with contextlib.suppress(ImportError):  # importing it gives `input` editing and a history
            import readline  # noqa: F401
        self._pier.model_metadata(self._model)  # so that a wrong name fails before the first question
        print(f"Chat with {self._model}. Ctrl-C stops an answer, {_CLEAR} starts again, and Ctrl-D leaves.")
        for question in _questions():
            if question == _CLEAR:
                self._history = self._opening
                continue
            try:
                self.ask(question)
            except KeyboardInterrupt:
                pass
            except OdlaError as error:  # the history may only be too long, so the chat goes on
                print(f"tensorpier: {error.status.wire_name}: {harmless(str(error))}", file=sys.stderr)


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def given_question(words: Sequence[str]) -> str | None:
    """The command's words and then its piped input, or None if the questions are to come from the terminal."""
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    if is_terminal and not words:
        return None
    piped = "" if is_terminal or sys.stdin is None else sys.stdin.read().strip()
    if not (question := "\n\n".join(filter(None, [" ".join(words), piped]))):
        raise ValueError("there is nothing to ask: give a prompt, pipe one in, or use a terminal")
    return question


def only_chat_model(pier: Client) -> str:
    """The server's only model, or the only loaded one that takes messages. To look at the others would load them."""
    ready = [state for state in pier.models() if state["state"] == "READY"]
    names = list(dict.fromkeys(state["name"] for state in ready))
    if len(names) == 1:
        return names[0]
    loaded = dict.fromkeys(state["name"] for state in ready if state["reason"] in ("", PINNED))
    chats = [name for name in loaded if any(spec["name"] == MESSAGES for spec in pier.model_metadata(name)["inputs"])]
    if len(chats) != 1:
        raise ValueError(f"name the model to chat with; the server has: {', '.join(chats or names) or 'none'}")
    return chats[0]


def _questions() -> Iterator[str]:
    while True:
        try:
            line = input(_PROMPT).strip()
        except KeyboardInterrupt:  # as in a shell, it drops the line
            print()
            continue
        except EOFError:
            print()
            return
        if line in _EXITS:
            return
        if line:
            yield line
