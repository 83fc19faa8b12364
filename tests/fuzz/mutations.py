"""Seeded mutators of bytes, text and JSON-like values, and the runner that feeds their output to a parser.

    def test_the_parser():
        fuzz(lambda random: mutate_text(random, random.choice(EXAMPLES)), parse_and_check, inputs=2000)

FUZZ_INPUTS replaces each test's own number of inputs, and FUZZ_SEED picks other inputs.
"""

import json
import os
import re
import signal
import time
from collections import Counter
from random import Random

from tensorpier.protocol.errors import Cause, OdlaError

SEED = int(os.environ.get("FUZZ_SEED", "0"))
HANG_CPU_SECONDS = 5
LONGEST_MESSAGE = 2000

EDGE_INTEGERS = [
    sign * 2**bits + step
    for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0, 1)
]
EDGE_FLOATS = [0.0, -0.0, 0.5, 1.0, -1.5, 1e-46, 5e-324, 65520.0, 3.5e38, 1e308, *map(float, ["inf", "-inf", "nan"])]
EDGE_TEXTS = [
    "",
    " ",
    "0",
    "-1",
    "1e3",
    "true",
    "NaN",
    "a" * 5000,
    "\0",
    "\r\n",
    "é",
    "٣",
    "²",
    "😀",
    "\ud800",
    "../x",
    "{0}%s",
]
_MARKS = [*"{}[]()<>:,;\"'\\#-+.e \t\n", "\r\n", "\ufeff", "\\u", "\\x", "null"]
# Just within, and well past, Python's limits on digits and on recursion.
_MARKS += ["9" * 4000, "9" * 5000, "[" * 600 + "]" * 600, "[" * 2000, "{" * 2000]
_TOKEN = re.compile(r'"[^"]*"|[\w.+-]+|\s+|.', re.DOTALL)


def input_count(default):
    return int(os.environ.get("FUZZ_INPUTS", default))


class Hang(BaseException):
    """Not an Exception, so that no parser can catch it."""


def fuzz(generate, check, inputs):
    """Calls `check(generate(random))` many times. Each must return, or raise a short OdlaError that is not our bug.

    `check` asserts what it can about an input that is accepted. A failure shows the input. Both outcomes must occur,
    or the inputs test too little. Prints the figures, and returns the count of each cause, with None for accepted.
    """
    random, outcomes, started = Random(SEED), Counter(), time.process_time()
    previous = signal.signal(signal.SIGPROF, _raise_hang)
    try:
        for number in range(input_count(inputs)):
            given = generate(random)
            try:
                outcomes[_outcome(check, given)] += 1
            except BaseException as failure:
                failure.add_note(f"input {number} of FUZZ_SEED={SEED}: {given!a:.20000}")
                raise
    finally:
        signal.signal(signal.SIGPROF, previous)
    total, seconds = outcomes.total(), time.process_time() - started
    print(f"\n{total} inputs, {outcomes[None] / total:.0%} accepted, {seconds / total * 1e5:.0f} CPU s per 100,000")
    assert 0 < outcomes[None] < total, outcomes
    return outcomes


def _outcome(check, given):
    # CPU time, so that a busy machine does not look like a hang. pytest's timeout ends a wait that uses none.
    signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
    try:
        check(given)
    except OdlaError as error:
        if error.cause is Cause.INTERNAL:
            raise
        assert 0 < len(str(error).encode()) <= LONGEST_MESSAGE, "the message is empty, or repeats too much of the input"
        return error.cause
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def _raise_hang(*_):
    raise Hang(f"one input took over {HANG_CPU_SECONDS} s of CPU time")


def _rounds(random):
    """Mostly one change, which leaves an input valid enough to get past the first checks."""
    return range(random.choice([1, 1, 1, 1, 2, 2, 3, 6]))


def _splice(random, items, new):
    """Drops, repeats, moves or replaces a short run of a sequence, cuts the sequence short, or inserts `new`."""
    start = random.randint(0, len(items))
    end = start + random.choice([1, 1, 1, 2, 4, 8, 32])
    before, run, after = items[:start], items[start:end], items[end:]
    return random.choice(
        [
            before + after,
            before + run + run + after,
            before + after + run,
            before + new + after,
            before + new + run + after,
            before,
        ]
    )


def mutate_bytes(random, data):
    data = bytes(data)
    for _ in _rounds(random):
        if not data or random.random() < 0.3:
            data = _splice(random, data, random.randbytes(random.choice([1, 2, 4, 8])))
            continue
        width = random.choice([1, 1, 2, 4, 4, 4, 8])
        start = random.randrange(len(data)) // width * width
        old = data[start : start + width]
        number = int.from_bytes(old, "little")
        flipped = number ^ (1 << random.randrange(8 * len(old)))
        new = random.choice([flipped, number + 1, number - 1, random.randint(0, 9), random.choice(EDGE_INTEGERS)])
        data = data[:start] + (new % 256 ** len(old)).to_bytes(len(old), "little") + data[start + width :]
    return data


def mutate_text(random, text, words=()):
    """Works on tokens. `words` are those of the format, to put in. The result may hold a lone surrogate."""
    tokens = _TOKEN.findall(text)
    for _ in _rounds(random):
        new = str(random.choice(random.choice([_MARKS, EDGE_TEXTS, EDGE_INTEGERS, EDGE_FLOATS, words or _MARKS])))
        if not tokens or random.random() < 0.5:
            tokens = _splice(random, tokens, [new])
            continue
        place = random.randrange(len(tokens))
        tokens[place] = random.choice([new, new, f'"{new}"', tokens[place].swapcase(), random.choice(tokens)])
    return "".join(tokens)


def mutate_value(random, value, words=()):
    """Changes nested dicts, lists and scalars, and leaves the original as it was. `words` serve as keys and values."""
    for _ in _rounds(random):
        value = _mutate_part(random, value, list(words) or EDGE_TEXTS)
    return value


def mutated_json(random, document, words=()):
    """As bytes, and mostly with its syntax intact."""
    if (way := random.random()) < 0.7:
        return json.dumps(mutate_value(random, document, words), indent=random.choice([None, 1])).encode()
    if way < 0.92:
        return mutate_text(random, json.dumps(document), words).encode(errors="surrogatepass")
    return mutate_bytes(random, json.dumps(document).encode())


def _mutate_part(random, value, words):
    if random.random() < 0.06:
        return random.choice([any_value(random, words), [value], {random.choice(words): value}])
    if isinstance(value, dict) and value:
        key = random.choice(list(value))
        if random.random() < 0.85:
            return value | {key: _mutate_part(random, value[key], words)}
        others = {name: item for name, item in value.items() if name != key}
        new_key = random.choice(random.choice([words, words, EDGE_TEXTS]))
        return random.choice([others, others | {new_key: value[key]}, value | {new_key: any_value(random, words)}])
    if isinstance(value, list) and value:
        if random.random() < 0.2:
            return _splice(random, value, [any_value(random, words)])
        place = random.randrange(len(value))
        return [*value[:place], _mutate_part(random, value[place], words), *value[place + 1 :]]
    if random.random() < 0.3:
        return any_value(random, words)
    match value:
        case bool():
            return not value
        case int():
            return random.choice([value + 1, value - 1, -value, random.randint(0, 9), random.choice(EDGE_INTEGERS)])
        case float():
            return random.choice([value * 2, -value, random.uniform(-2, 2), random.choice(EDGE_FLOATS)])
        case str():
            return random.choice([value.swapcase(), random.choice(words), value + random.choice(EDGE_TEXTS)])
    return any_value(random, words)


def any_value(random, words=EDGE_TEXTS):
    others = [None, True, False, [], {}, [[]], [None], [1, [2]], {"": {}}, 10**400]
    return random.choice(random.choice([EDGE_INTEGERS, EDGE_FLOATS, EDGE_TEXTS, range(5), words, others]))
