"""The growing wait before a process that keeps failing is started again."""


class Backoff:
    """Counts failures in a row. The wait after each is twice the one before, up to a limit."""

    def __init__(self, first_seconds: float = 0.1, longest_seconds: float = 10.0) -> None:
        self._first, self._longest = first_seconds, longest_seconds
        self.failures = 0
        self._seconds = 0.0

    def after_failure(self) -> float:
        """The seconds to wait."""
        self.failures += 1
        self._seconds = min(max(2 * self._seconds, self._first), self._longest)
        return self._seconds

    def reset(self) -> None:
        self.failures, self._seconds = 0, 0.0
