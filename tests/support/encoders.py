"""An encoder's runner in this process, called as the engine calls it."""

import numpy as np

from tensorpier_server.backends.transformers import loader
from tensorpier_server.spec.backends import TRANSFORMERS
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.text import SECOND_SEGMENT, TOKENS, VALUES

CPU = Device("cpu", "cpu", 1, 2**32, 2**30)


class Encoder:
    def __init__(self, folder, device=CPU, **options):
        file = ModelFile(TRANSFORMERS, folder / "config.json", 0)
        self.runner, self.description = loader.load(file, ModelOptions(**options), device)
        self.text, self.batching = self.description.text, self.description.parameters["batching"]

    def tokens(self, *segments):
        """Of a text, or of a pair."""
        from tokenizers import Tokenizer

        encoded = Tokenizer.from_str(self.text.tokenizer).encode(*segments)
        return np.array(encoded.ids) + SECOND_SEGMENT * np.array(encoded.type_ids)

    def run(self, rows, interrupt=None):
        tokens = np.array([np.asarray(row, "<i4").tobytes() for row in rows], object)
        scope = Scope(interrupt or Interrupt(), np.empty, PrepackCache())
        values = self.runner.run({TOKENS: tokens}, (VALUES,), None, scope)[VALUES]
        return values if isinstance(values, np.ndarray) else values.cpu().numpy()

    def __call__(self, texts):
        return self.run([self.tokens(*[text] if isinstance(text, str) else text) for text in texts])
