"""Ends a transcription early if it cannot finish within `max_run_seconds`."""

import time

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.transformers.pipeline_tasks.base import Row

_WATCHED_SHARE = 0.2  # of the limit, before the pace is trusted
_MARGIN = 1.5


class Pace:
    """Predicts a recording's time from the part that is done, to spare the device a run that would be thrown away."""

    def __init__(self, row: Row, audio_seconds: float, max_run_seconds: float) -> None:
        self._row = row
        self._audio_seconds = audio_seconds
        self._limit = max_run_seconds
        self._started = self._prepared = time.monotonic()

    def check(self, share_done: float) -> None:
        now = time.monotonic()
        if not share_done:  # the features of the whole recording come first, and say nothing of the pace
            self._prepared = now
            return
        watched = now - self._prepared
        predicted = self._prepared - self._started + watched / share_done
        if watched > _WATCHED_SHARE * self._limit and predicted > _MARGIN * self._limit:
            raise self._row.refusal(
                f"has {self._audio_seconds:.0f} seconds of audio, which would take about {predicted:.0f} "
                f"seconds, and the limit is {self._limit:g} (max_run_seconds); send it in pieces",
                Cause.TOO_LARGE,
            )
