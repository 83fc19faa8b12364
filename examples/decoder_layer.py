"""Generate tokens with a decoder layer whose weights and cache stay on the device. Start the server with `make serve`.

python examples/decoder_layer.py [URL]

The weights are random, so the tokens mean nothing. After the weights, only token ids cross the wire.
"""

import sys

import numpy as np

import tensorpier

VOCABULARY, WIDTH, HIDDEN = 256, 128, 352
HEADS, CACHE_HEADS, HEAD_WIDTH, MOST_POSITIONS = 8, 2, 16, 64
PROMPT = [17, 4, 203, 96, 42]
SAMPLING = {"topk": 40, "topp": 0.9, "temperature": 0.8}
DRAWS = np.random.default_rng(1).random(8)


def random_weights():
    random = np.random.default_rng(0)
    matrices = {
        "q": (WIDTH, HEADS * HEAD_WIDTH),
        "k": (WIDTH, CACHE_HEADS * HEAD_WIDTH),
        "v": (WIDTH, CACHE_HEADS * HEAD_WIDTH),
        "out": (HEADS * HEAD_WIDTH, WIDTH),
        "up": (WIDTH, HIDDEN),
        "gate": (WIDTH, HIDDEN),
        "down": (HIDDEN, WIDTH),
        "logits": (WIDTH, VOCABULARY),
    }
    weights = {name: random.normal(0, shape[0] ** -0.5, shape) for name, shape in matrices.items()}
    weights |= {name: random.uniform(0.5, 1.5, WIDTH) for name in ("first_norm", "second_norm", "last_norm")}
    weights["embedding"] = random.normal(0, 1, (VOCABULARY, WIDTH))
    return {name: array.astype(np.float32) for name, array in weights.items()}


class Decoder:
    def __init__(self, pier, weights):
        self.pier = pier
        self.weights = {name: pier.put(array) for name, array in weights.items()}
        angles = np.outer(np.arange(MOST_POSITIONS), 10000 ** -(np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))
        self.tables = [pier.put(table.astype(np.float32)) for table in (np.sin(angles), np.cos(angles))]
        self.caches = [pier.put(np.zeros((CACHE_HEADS, MOST_POSITIONS, HEAD_WIDTH), np.float32)) for _ in "kv"]
        self.length = 0

    def op(self, name, *inputs, **params):
        """The results stay on the server, until their handles are dropped."""
        results = self.pier.run_op(name, inputs, params, keep=True)
        return results[0] if len(results) == 1 else results

    def heads(self, x, name, positions=None):
        """Projects [tokens, width] to [heads, tokens, head width], rotated if positions are given."""
        projected = self.op("gemm", x, self.weights[name])
        tokens, width = projected.shape
        count = width // HEAD_WIDTH
        if positions is not None:
            split = self.op("rearrange", projected, shape=[tokens, count, HEAD_WIDTH])
            projected = self.op("rope", split, positions, *self.tables, algo="gpt_neox")
        return self.op("rearrange", projected, shape=[count, tokens, HEAD_WIDTH], src_strides=[HEAD_WIDTH, width, 1])

    def feed(self, tokens):
        """Adds these tokens to the caches, and returns the logits of the next one."""
        op, w = self.op, self.weights
        positions = np.arange(self.length, self.length + len(tokens))
        x = op("embedding", tokens, w["embedding"])

        normed = op("rms_norm", x, w["first_norm"])
        q, k, v = self.heads(normed, "q", positions), self.heads(normed, "k", positions), self.heads(normed, "v")
        attended = op("attention", q, k, v, *self.caches, pos=self.length)
        self.length += len(tokens)
        joined = op("rearrange", attended, shape=[len(tokens), HEADS * HEAD_WIDTH])

        normed, x = op("add_rms_norm", op("gemm", joined, w["out"]), x, w["second_norm"])
        hidden = op("swiglu", op("gemm", normed, w["up"]), op("gemm", normed, w["gate"]))
        x = op("gemm", hidden, w["down"], x, beta=1)

        last = op("rearrange", x, shape=[1, WIDTH], src_offset=(len(tokens) - 1) * WIDTH)
        return op("gemm", op("rms_norm", last, w["last_norm"]), w["logits"])


def main():
    with tensorpier.Client(*sys.argv[1:]) as pier:
        decoder, generated = Decoder(pier, random_weights()), []
        for draw in DRAWS:
            logits = decoder.feed(generated[-1:] or PROMPT)
            (token,) = pier.run_op("random_sample", [logits], {"random_val": draw, **SAMPLING})
            generated.append(int(token))
        print(f"{PROMPT} goes on with {generated}")
        print(f"the last token's logit was {logits.numpy()[0, generated[-1]]:.5f}")


if __name__ == "__main__":
    main()
