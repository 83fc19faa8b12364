"""A light tenant's latency while another floods MiniLM, on tensorpier, Triton and MLServer."""

import contextlib
import math
import statistics
import time
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import flood_chart, minilm, minilm_peers, page, servers, shared_server
from benchmarks.callers import Callers, Question, Traffic, answers_during
from benchmarks.measuring import Span, in_turns, print_header, print_row, ratio, wait
from benchmarks.shared_server import MINILM, SECOND_MINILM, UNCHUNKED_MINILM, key_of

_CONNECTIONS, _FLOOD_SHAPE, _LIGHT_SHAPE, _PACE = 16, (8, 128), (1, 16), 20
_SETTING = "{} connections flood MiniLM with {} x {} tokens; a light tenant sends {} x {}".format(
    _CONNECTIONS, *_FLOOD_SHAPE, *_LIGHT_SHAPE
)
_TURN_FACTOR = 3  # one request of the flood takes a good part of a second
_LONGEST_STRETCH = 4  # how many times longer a turn may last to get its samples
_SAME_MODEL = "same model"


class _Case(NamedTuple):
    server_name: str
    name: str
    server: servers.Running
    door: str = "http"
    flood_model: str = MINILM
    light_model: str = MINILM
    pace: float | None = _PACE

    @property
    def flood(self):
        questions = [Question(minilm.inputs(*_FLOOD_SHAPE))]
        return Traffic(self.server, key_of("flood"), self.flood_model, questions, _CONNECTIONS, door=self.door)

    @property
    def light(self):
        questions = [Question(minilm.inputs(*_LIGHT_SHAPE))]
        return Traffic(self.server, key_of("light"), self.light_model, questions, pace=self.pace, door=self.door)


class _Round(NamedTuple):
    alone: list  # the light tenant's calls
    flooded: list
    flooded_span: Span
    flood_rate_alone: float
    flood_rate_shared: float


def _cases(ours, triton, mlserver):
    return [
        _Case("tensorpier", _SAME_MODEL, ours),
        _Case("tensorpier", "another model", ours, light_model=SECOND_MINILM),
        _Case("tensorpier", "unchunked model", ours, flood_model=UNCHUNKED_MINILM, light_model=UNCHUNKED_MINILM),
        _Case("tensorpier", "same model, unpaced", ours, pace=None),
        _Case("Triton 2.51, Python backend", _SAME_MODEL, triton),
        # Its HTTP door has no binary tensors, and JSON would slow it.
        _Case("MLServer 1.7.1", _SAME_MODEL, mlserver, door="grpc"),
    ]


def _warm_up(callers, case):
    for traffic in (case.flood._replace(connections=1), case.light):
        with callers.sending(traffic):
            callers.wait_until_finished(2)


def _light_turn(light, case, seconds):
    began = time.perf_counter()
    with light.sending(case.light) as calls:
        time.sleep(seconds)
        light.wait_until_finished(math.ceil(_PACE * seconds), at_most_seconds=(_LONGEST_STRETCH - 1) * seconds)
    return calls, Span(began, time.perf_counter())


def _round(flood, light, case, seconds):
    alone, _ = _light_turn(light, case, seconds)
    with flood.sending(case.flood) as flood_calls:
        time.sleep(shared_server.SECONDS_UNTIL_ALONE)
        undisturbed = wait(seconds)
        flooded, shared = _light_turn(light, case, seconds)
    rates = [answers_during(span, flood_calls) / span.seconds for span in (undisturbed, shared)]
    return _Round(alone, flooded, shared, *rates)


def _latency(rounds):
    alone = [1e3 * call.span.seconds for one in rounds for call in one.alone]
    flooded = [1e3 * call.span.seconds for one in rounds for call in one.flooded]
    return flood_chart.Latency(np.median(alone), np.median(flooded), np.percentile(flooded, 99), len(flooded))


def _print_latencies(results):
    columns = ["Server", "Case", "Protocol", "p50 alone", "p50 flooded", "p99 flooded", "p99 / p50 alone", "Samples"]
    print_header(f"{_SETTING}, up to {_PACE} times a second. Its latency in ms", *columns)
    for case, rounds in results:
        *milliseconds, samples = latency = _latency(rounds)
        figures = [f"{figure:.1f}" for figure in (*milliseconds, latency.p99_flooded / latency.p50_alone)]
        print_row(case.server_name, case.name, case.door, *figures, str(samples))


def _print_flood_rates(results):
    columns = ["Case", "Light tenant", "Its device time alone", "Flood alone", "Flood beside it", "Kept"]
    print_header("What the flood keeps of the device time that the light tenant leaves", *columns)
    for case, rounds in results:
        light_rates = np.array([len(one.flooded) / one.flooded_span.seconds for one in rounds])
        light_costs = np.array([statistics.mean(call.device_seconds for call in one.alone) for one in rounds])
        alone, shared = np.array([(one.flood_rate_alone, one.flood_rate_shared) for one in rounds]).T
        print_row(
            case.name,
            f"{np.median(light_rates):.1f}/s",
            f"{1e3 * np.median(light_costs):.1f} ms",
            *(f"{np.median(rates):.2f}/s" for rates in (alone, shared)),
            ratio(shared, alone * (1 - light_rates * light_costs)),
        )


def run(rounds, seconds):
    with contextlib.ExitStack() as stack:
        models = stack.enter_context(shared_server.minilm_folder())
        ours = stack.enter_context(shared_server.start({"flood": 1, "light": 1}, "--models", models))
        cases = _cases(ours, stack.enter_context(minilm_peers.triton()), stack.enter_context(minilm_peers.mlserver()))
        flood, light = stack.enter_context(Callers()), stack.enter_context(Callers())
        for case in cases:
            _warm_up(light, case)
        figures = in_turns([partial(_round, flood, light, case, _TURN_FACTOR * seconds) for case in cases], rounds)
    results = list(zip(cases, figures, strict=True))
    _print_latencies(results)
    _print_flood_rates([(case, measured) for case, measured in results if case.server is ours])
    charted = {case.server_name: _latency(measured) for case, measured in results if case.name == _SAME_MODEL}
    (page.DOCS / "flood.svg").write_text(flood_chart.draw(_SETTING, charted))
