"""How two tenants with weights 3:1 divide the device, and whether a lone tenant gets all of it."""

import contextlib
import statistics
from functools import partial
from typing import NamedTuple

from benchmarks import minilm, servers, shared_server
from benchmarks.callers import Callers, Question, Traffic, answers_during
from benchmarks.measuring import in_turns, print_header, print_row, ratio, wait
from benchmarks.shared_server import MINILM, UNCHUNKED_MINILM, key_of

_WEIGHTS = {"heavy": 3, "light": 1}
_TURN_FACTOR = 3  # a large request takes a good part of a second
_SETTLING_CALLS = 3


class _Load(NamedTuple):
    connections: int
    rows: int
    tokens: int

    def __str__(self):
        return f"{self.connections} of {self.rows} x {self.tokens}"

    def traffic(self, server, key, model=MINILM):
        return Traffic(server, key, model, [Question(minilm.inputs(self.rows, self.tokens))], self.connections)


_MIXES = [  # the model, the heavy tenant's load and the light one's
    (MINILM, _Load(1, 1, 32), _Load(16, 8, 128)),
    (MINILM, _Load(16, 8, 128), _Load(1, 1, 32)),
    (MINILM, _Load(4, 1, 32), _Load(4, 1, 32)),
    (MINILM, _Load(4, 8, 128), _Load(4, 8, 128)),
    (MINILM, _Load(2, 1, 128), _Load(16, 1, 128)),
    (UNCHUNKED_MINILM, _Load(4, 1, 128), _Load(16, 8, 128)),
]
_LONE_LOADS = [_Load(16, 1, 32), _Load(4, 8, 128)]


def _charged_during(seconds, server):
    """Waits, then gives the span and each tenant's device seconds in it."""
    before = shared_server.usage(server)
    span = wait(seconds)
    after = shared_server.usage(server)
    return span, {name: after[name]["device_seconds"] - before[name]["device_seconds"] for name in _WEIGHTS}


def _print_mix(server, heavy, light, seconds, model, heavy_load, light_load):
    # The heavy tenant stops first, or the light one's queue would drain at a quarter of the speed.
    with (
        light.sending(light_load.traffic(server, key_of("light"), model)) as light_calls,
        heavy.sending(heavy_load.traffic(server, key_of("heavy"), model)) as heavy_calls,
    ):
        for callers in (heavy, light):
            callers.wait_until_finished(_SETTLING_CALLS)
        span, charged = _charged_during(seconds, server)
    heavy_rows = heavy_load.rows * answers_during(span, heavy_calls)
    light_rows = light_load.rows * answers_during(span, light_calls)
    row_share = f"{heavy_rows / (heavy_rows + light_rows):.1%}" if heavy_load.tokens == light_load.tokens else ""
    busy = sum(charged.values())
    shares = [f"{charged['heavy'] / busy:.1%}", row_share, f"{busy / span.seconds:.2f}"]
    print_row(model, str(heavy_load), str(light_load), *shares)


def _lone_turn(callers, traffic, seconds):
    """Calls a second, and the part of the time that was charged, which a keyless server is not asked for."""
    with callers.sending(traffic) as calls:
        callers.wait_until_finished(_SETTLING_CALLS)
        span, charged = _charged_during(seconds, traffic.server) if traffic.key else (wait(seconds), {})
    return answers_during(span, calls) / span.seconds, sum(charged.values()) / span.seconds


def _print_lone(server, keyless, callers, load, rounds, seconds):
    traffics = [load.traffic(server, key_of("light")), load.traffic(keyless, None)]
    for traffic in traffics:
        _lone_turn(callers, traffic, shared_server.SECONDS_UNTIL_ALONE)
    keyed_turns, keyless_turns = in_turns([partial(_lone_turn, callers, one, seconds) for one in traffics], rounds)
    keyed_rates, busy = zip(*keyed_turns, strict=True)
    keyless_rates, _ = zip(*keyless_turns, strict=True)
    medians = [f"{load.rows * statistics.median(rates):.1f}" for rates in (keyed_rates, keyless_rates)]
    print_row(str(load), *medians, ratio(keyed_rates, keyless_rates), f"{statistics.mean(busy):.2f}")


def run(rounds, seconds):
    seconds *= _TURN_FACTOR
    with contextlib.ExitStack() as stack:
        models = stack.enter_context(shared_server.minilm_folder())
        server = stack.enter_context(shared_server.start(_WEIGHTS, "--models", models))
        heavy, light = stack.enter_context(Callers()), stack.enter_context(Callers())

        title = "Weights 3:1 on MiniLM, as connections of rows x tokens: the share of weight 3"
        print_header(title, "Model", "Weight 3", "Weight 1", "Of device time", "Of rows", "Device time / wall time")
        for mix in _MIXES:
            # Drift touches both tenants at once, so one long turn will do.
            _print_mix(server, heavy, light, rounds * seconds, *mix)

        keyless = stack.enter_context(servers.tensorpier(minilm.FLAG))
        columns = ["Load", "Weight 1", "Keyless server", "Ratio", "Device time / wall time"]
        print_header("A lone tenant, in rows a second", *columns)
        for load in _LONE_LOADS:
            _print_lone(server, keyless, light, load, rounds, seconds)
