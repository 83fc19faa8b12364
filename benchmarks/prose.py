"""Seeded English for text models. Nearly every word is one token."""

import itertools
import random

CHAT_REPO, EMBEDDER_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"

_WHO = ["captain", "teacher", "doctor", "farmer", "child", "pilot", "artist", "king", "student", "driver", "writer"]
_WHICH = ["old", "young", "quiet", "brave", "tired", "small", "happy", "strange", "famous", "careful", "proud"]
_DID = ["found", "painted", "sold", "watched", "opened", "carried", "built", "lost", "cleaned", "studied", "moved"]
_WHAT = ["boat", "door", "map", "letter", "garden", "bridge", "clock", "box", "window", "machine", "book", "wall"]
_WHERE = ["near the river", "in the city", "after the storm", "before dinner", "on the island", "last winter"]
_CLAUSE = [["the"], _WHICH, _WHO, _DID, ["the"], _WHAT, _WHERE]
_MOST_CLAUSES = 3


def sentences(seed=0):
    """Without end, of 8 to 29 words each."""
    choices = random.Random(seed)
    while True:
        clauses = [" ".join(map(choices.choice, _CLAUSE)) for _ in range(choices.randint(1, _MOST_CLAUSES))]
        yield f"{' and '.join(clauses).capitalize()}."


def take(items, count):
    return list(itertools.islice(items, count))


def chats(words, seed=0):
    """Without end, of `words` words to go on from. They differ from the start, so no prefix cache has a page of one."""
    numbers, told = random.Random(seed), (word for sentence in sentences(seed) for word in sentence.split())
    while True:
        yield [
            {"role": "system", "content": f"{numbers.randrange(10**8, 10**9)} is your number."},
            {"role": "user", "content": f"Write a very long story from these notes. {' '.join(take(told, words))}"},
        ]
