"""Predicts a job's device time from its target's earlier runs."""

from tensorpier_server.targets import Job, Target

# Long enough that a target's first job is never mistaken for a tiny one.
_UNKNOWN_SECONDS = 0.01
# Every job costs something, even one with empty inputs.
_OVERHEAD_BYTES = 16


def predict(job: Job) -> float:
    """The faster of the last two runs sets the rate, so that one cold or interrupted run misleads nobody."""
    rates = job.target.seconds_per_byte
    return min(rates) * (job.size + _OVERHEAD_BYTES) if rates else _UNKNOWN_SECONDS


def learn(target: Target, size: int, jobs: int, seconds: float) -> None:
    target.seconds_per_byte = (*target.seconds_per_byte[-1:], seconds / (size + jobs * _OVERHEAD_BYTES))
