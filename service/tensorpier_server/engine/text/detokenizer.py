"""Turns one sequence's tokens into text as they come."""

from collections.abc import Sequence

from tensorpier_server.registry.text.tokenizer import TextTokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 16
# After this many tokens without a whole character, they are taken to be invalid.
_UNFINISHED_TOKENS = 64


class Detokenizer:
    """The text of one choice. It holds back half a character, and what may be the start of a stop string."""

    def __init__(self, tokenizer: TextTokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """The text continues that of the tokens `before`, which decide whether it starts with a space."""
        self.has_stopped = False
        self._decode, self._special = tokenizer.decode, tokenizer.special
        self._stops = stops
        self._held = ""
        # The latest tokens. Those before `_settled` only give the others their context.
        self._window = [token for token in before[-_CONTEXT_TOKENS:] if token not in self._special]
        while (text := self._decode(self._window)).startswith(_REPLACEMENT):
            del self._window[0]
        self._settled, self._shown = len(self._window), len(text.rstrip(_REPLACEMENT))

    def add(self, token: int) -> str:
        """The text that can now be sent."""
        if token in self._special:
            return self._stop_here() if self._special[token] in self._stops else ""
        self._window.append(token)
        finished = text = self._decode(self._window)
        if may_wait := len(self._window) < self._settled + _UNFINISHED_TOKENS:
            finished = text.rstrip(_REPLACEMENT)
        new, self._shown = finished[self._shown :], max(self._shown, len(finished))
        if (new and finished == text) or not may_wait:
            del self._window[: self._settled]
            self._settled, self._shown = len(self._window), len(self._decode(self._window))
        return self._up_to_a_stop(new) if self._stops else new

    def finish(self) -> str:
        """What was held back."""
        if self.has_stopped:
            return ""
        return self._up_to_a_stop(self._decode(self._window)[self._shown :]) + self._held

    def _stop_here(self) -> str:
        """A special token has no text, so a stop string that spells one is not found in the text."""
        rest, self.has_stopped = self.finish(), True
        return rest

    def _up_to_a_stop(self, new: str) -> str:
        text = self._held + new
        # The one that ends first, so that the result does not depend on where the tokens were cut.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        self._held = text[next(starts, len(text)) :]
        return text[: len(text) - len(self._held)]
