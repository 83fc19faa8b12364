"""Grammars, under a random model that knows nothing of JSON."""

import json

import jsonschema
import pytest
from llguidance import LLMatcher

from tensorpier_server.spec.text import GRAMMAR_FAILED, SAMPLED, Piece, Sampling

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "size": {"enum": [1, 22, None]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
PROMPT, END = [40, 41], 2


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """Appends a token to each sequence. The model has more logits than its tokenizer has tokens."""
    from tests.support import decoders, text_models

    loaded = decoders.load(text_models.decoder(tmp_path_factory.mktemp("llama"), vocab_size=403))

    def step(sequences, samplings):
        pieces = [
            Piece(number, 0, tokens, decoders.int32(range(4 * at, 4 * at + 4)), sampling, decoders.int32(tokens), 2)
            for at, ((number, tokens), sampling) in enumerate(zip(sequences.items(), samplings, strict=True))
        ]
        sampled = decoders.run(loaded, pieces)[SAMPLED].tolist()
        return {number: [*tokens, token] for (number, tokens), token in zip(sequences.items(), sampled, strict=True)}

    return step


@pytest.fixture(scope="module")
def grammar_module():
    from tensorpier_server.backends.transformers.decoding import grammar

    return grammar


def generate(step, first_number, steps=55):
    sequences = dict.fromkeys(range(first_number, first_number + 4), PROMPT)
    for _ in range(steps):
        sequences = step(sequences, [Sampling(seed=seed, grammar=GRAMMAR) for seed in range(4)])
    return list(sequences.values())


def test_text_follows_the_schema_and_then_only_ends(step):
    from tests.support import text_models

    sequences = generate(step, 0)
    assert len(set(map(tuple, sequences))) > 1
    for tokens in sequences:
        end = tokens.index(END)
        jsonschema.validate(json.loads(text_models.tokenizer().decode(tokens[2:end])), SCHEMA)
        assert set(tokens[end:]) == {END}


def test_matchers_are_made_again_when_missing_or_out_of_step(step, grammar_module, monkeypatch):
    due = generate(step, 10, 20)
    assert generate(step, 10, 20) == due
    assert generate(lambda *arguments: step(*arguments) and step(*arguments), 20, 20) == due
    monkeypatch.setattr(grammar_module, "MOST_MATCHERS", 1)
    assert generate(step, 30, 20) == due


def test_a_failed_grammar_ends_only_its_own_row(step):
    good = Sampling(grammar=GRAMMAR)
    alone = step({40: PROMPT}, [good])[40][-1]
    sequences = step({41: PROMPT, 42: [*PROMPT, 50], 43: PROMPT}, [Sampling(grammar="start: ("), good, good])
    assert [tokens[-1] for tokens in sequences.values()] == [GRAMMAR_FAILED, GRAMMAR_FAILED, alone]


def test_a_grammar_that_outruns_its_allowance_fails(step, grammar_module, monkeypatch):
    monkeypatch.setattr(grammar_module, "MOST_SECONDS", 0)
    failed, free = step({50: PROMPT, 51: PROMPT}, [Sampling(grammar=GRAMMAR), Sampling()]).values()
    assert failed[-1] == GRAMMAR_FAILED
    assert free[-1] >= 0
