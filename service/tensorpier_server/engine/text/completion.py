"""Turns one sequence's tokens into text as they come."""

from collections.abc import Sequence

from tensorpier_server.registry.text.tokenizer import TextTokenizer

_REPLACEMENT = "\ufffd"
# A decoder shows an unfinished character as up to this many replacement characters.
_UNFINISHED = 3
_CONTEXT_TOKENS = 4


class Completion:
    """The text of one choice. It holds back half a character, and what may be the start of a stop string."""

    def __init__(self, tokenizer: TextTokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """The text continues that of the tokens `before`, which decide whether it starts with a space."""
        self.has_stopped = False
        self._decode = tokenizer.decode
        self._stops = stops
        self._held = ""
        # The latest tokens. Those before `_settled` only give the others their context.
        self._window = list(before[-_CONTEXT_TOKENS:])
        text = self._decode(self._window)
        self._settled, self._shown = len(self._window), len(_finished(text))

    def add(self, token: int) -> str:
        """The text that can now be sent."""
        self._window.append(token)
        text = self._decode(self._window)
        finished = _finished(text)
        new, self._shown = finished[self._shown :], max(self._shown, len(finished))
        if new and finished == text:
            del self._window[: self._settled]
            self._settled, self._shown = len(self._window), len(self._decode(self._window))
        return self._up_to_a_stop(new) if self._stops else new

    def finish(self) -> str:
        """What was held back."""
        if self.has_stopped:
            return ""
        return self._up_to_a_stop(self._decode(self._window)[self._shown :]) + self._held

    def _up_to_a_stop(self, new: str) -> str:
        text = self._held + new
        # The one that ends first, so that the result does not depend on where the tokens were cut.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        self._held = text[next(starts, len(text)) :]
        return text[: len(text) - len(self._held)]


def _finished(text: str) -> str:
    return text[: max(len(text.rstrip(_REPLACEMENT)), len(text) - _UNFINISHED)] if text[-1:] == _REPLACEMENT else text
