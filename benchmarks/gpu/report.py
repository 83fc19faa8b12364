"""The verdicts of one run of the GPU benchmark."""

import contextlib
import traceback


class Report:
    """Counts targets met and missed, and names what was skipped or failed. One failure does not end the run."""

    def __init__(self, on_gpu):
        self.on_gpu = on_gpu
        self.failed, self._skipped, self._met = [], [], []

    def verdict(self, target, met, of_speed=True):
        """A table's cell. Targets for speed mean nothing on a CPU."""
        if of_speed and not self.on_gpu:
            return f"{target}, not judged"
        self._met.append(met)
        return f"{target}, {'met' if met else '**missed**'}"

    def skip(self, what, missing):
        self._skipped.append(f"Skipped {what}: it needs {missing}.")

    @contextlib.contextmanager
    def attempt(self, what):
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failed.append(f"FAILED: {what}.")

    def summary(self):
        return "\n".join(
            [*self._skipped, *self.failed, f"Met {sum(self._met)} of the {len(self._met)} targets judged."]
        )
