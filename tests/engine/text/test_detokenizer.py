"""Text that is sent token by token equals that of all the tokens at once."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tensorpier.protocol.text import Task
from tensorpier_server.engine.text.detokenizer import Detokenizer
from tensorpier_server.registry.text.tokenizer import TextTokenizer
from tensorpier_server.spec.text import TextDescription

TEXT = "The pier reaches far into the bay. Grüße aus Köln, 你好 🌊🌊 and\n\nthe end"


def byte_level():
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=290, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    made.train_from_iterator([TEXT], trainer)
    made.add_special_tokens(["<s>"])
    return made


def sentencepiece():
    """As Llama 2's: it drops the first space, and spells rare characters as bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁abcdefghijklmnopqrstuvwxyzü", "▁a", "▁t"]
    merges = [("▁", "a"), ("▁", "t")]
    made = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    made.add_special_tokens(["<s>"])
    return made


@pytest.fixture(params=[byte_level, sentencepiece], scope="module")
def pair(request):
    plain = request.param()
    return plain, TextTokenizer(TextDescription(Task.GENERATION, plain.to_str(), max_tokens=100))


def pieces_of(ours, before, tokens, stops=()):
    detokenizer, pieces = Detokenizer(ours, before, stops), []
    for token in tokens:
        if not detokenizer.has_stopped:
            pieces.append(detokenizer.add(token))
    return [*pieces, detokenizer.finish()]


def test_no_piece_has_half_a_character_and_a_prompt_is_continued_with_its_space(pair):
    plain, ours = pair
    ids = plain.encode(TEXT).ids
    ids.insert(ids.index(plain.encode(" the").ids[-1]), plain.token_to_id("<s>"))
    for cut in range(len(ids)):
        before = plain.decode(ids[:cut])
        if "\ufffd" not in before:
            assert before + "".join(pieces_of(ours, ids[:cut], ids[cut:])) == TEXT, cut


def test_any_tokens_give_the_text_of_decoding_them_at_once():
    plain, draw = byte_level(), random.Random(0)
    ours = TextTokenizer(TextDescription(Task.GENERATION, plain.to_str(), max_tokens=100))
    for _ in range(500):
        ids = [draw.randrange(plain.get_vocab_size()) for _ in range(draw.randint(1, 20))]
        assert "".join(pieces_of(ours, [], ids)) == plain.decode(ids)


def test_no_part_of_a_stop_string_is_sent(pair):
    plain, ours = pair
    ids, draw = plain.encode(TEXT).ids, random.Random(0)
    for _ in range(200):
        stop = TEXT[(at := draw.randrange(len(TEXT))) : at + draw.randint(1, 9)]
        assert "".join(pieces_of(ours, [], ids, [stop, "the bay!", "end?"])) == TEXT[: TEXT.index(stop)]
    assert "".join(pieces_of(ours, [], ids, ["the end?"])) == TEXT


def test_the_bytes_of_the_tokens_make_the_text(pair):
    plain, ours = pair
    assert b"".join(map(ours.bytes_of, plain.encode(TEXT).ids)).decode().removeprefix(" ") == TEXT


def test_a_stop_string_may_spell_a_special_token(pair):
    plain, ours = pair
    ids = [*plain.encode("the").ids, plain.token_to_id("<s>"), *plain.encode(" end").ids]
    assert "".join(pieces_of(ours, [], ids, ["<s>", "the bay"])) == "the"
