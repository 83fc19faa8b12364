"""A pretend decoder for the simulation. Its next token is a hash of all that it finds in the sequence's pages."""

import zlib
from array import array
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from tensorpier_server.engine.drain import DrainTracker
from tensorpier_server.engine.text.generation import GenerationRequest
from tensorpier_server.engine.text.prompts import within_quota
from tensorpier_server.engine.text.sampling import SamplingFields
from tensorpier_server.scheduler.admission import Admission
from tensorpier_server.spec.jobs import Job, Target
from tensorpier_server.spec.text import PAGE_TOKENS, SAMPLED, Decoding, Sampling, TextDescription
from tensorpier_server.tenants.request_context import RequestContext
from tests.scheduler.simulation import BAD_INPUT, World

PAGE_BYTES = 1000
# A step that computes one of these tokens ends the worker in the first of the world's `poisons`, or just fails.
FATAL, REFUSED = 5000, 5001
STEP_SECONDS, TOKEN_SECONDS = 0.01, 0.0002


def next_token(tokens):
    return zlib.crc32(array("i", tokens).tobytes()) % 1000


def text_after(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return _decode(tokens[len(prompt) :]).encode()


def _decode(tokens):
    return "".join(f"{token} " for token in tokens)


class DecodingWorld(World):
    def __init__(self, pages=4096, **options):
        super().__init__(**options)
        decoding = Decoding(pages, PAGE_BYTES, 512, frozenset(), Sampling())
        self.model = SimpleNamespace(
            target=Target("chat", "model 'chat'", 64),
            text=TextDescription(None, vocabulary=6000, max_tokens=pages * PAGE_TOKENS, decoding=decoding),
            tokenizer=SimpleNamespace(decode=_decode, special=()),
            is_private=False,
        )
        self.admission = Admission(decoding, 0, self.now)
        self.steps = []  # the tokens of each piece
        self._slots = defaultdict(dict)  # by worker and runner

    def rows_of(self, call):
        if call.params is None:
            return super().rows_of(call)
        rows = [
            (len(piece.tokens) * TOKEN_SECONDS, (FATAL in piece.tokens) + BAD_INPUT * (REFUSED in piece.tokens), 0)
            for piece in call.params
        ]
        return np.array([(STEP_SECONDS, 0, 0), *rows])

    def step(self, worker, pieces):
        slots = self._slots[worker, self.model.target.key]

        def slot(piece, position):
            return array("i", piece.pages)[position // PAGE_TOKENS], position % PAGE_TOKENS

        for piece in pieces:
            slots.update({slot(piece, at): token for at, token in enumerate(piece.tokens, piece.position)})
        self.steps.append([len(piece.tokens) for piece in pieces])
        contexts = [
            [slots.get(slot(piece, at), -1) for at in range(piece.position + len(piece.tokens))]
            for piece in pieces
            if piece.sampling is not None
        ]
        return {SAMPLED: np.array(list(map(next_token, contexts)), np.int64)}

    async def generate(self, who, prompt, count, on_text=lambda: None, timeout=None, grammar=""):
        """Checks the text. Returns the seconds to its first token, and its usage. `on_text` may hold it back."""
        began, pieces, times = self.now(), [], []

        def on_partial(outputs):
            pieces.extend(outputs["text_output"])
            times.append(self.now())
            return on_text()

        context, fields = RequestContext(who, began), SamplingFields(max_tokens=count, stream=True)
        if timeout is not None:
            context.set_timeout(timeout, began)
        job = Job(self.model.target, {}, ("text_output", "usage"), 0, on_partial=on_partial)
        request = GenerationRequest(self.model, job, context, fields, self.scheduler, DrainTracker())
        fitted = within_quota(self.model, array("i", prompt), fields, who.tenant)
        last = (await request.run([fitted], grammar, lambda: self.admission)).outputs
        assert b"".join([*pieces, *last["text_output"]]) == text_after(prompt, count)
        return min(times, default=self.now()) - began, last["usage"].tolist()
