"""Predicts a job's device time from its target's earlier runs."""

from tensorpier_server.targets import Job, Target

# Long enough that a target's first job is never mistaken for a tiny one.
_UNKNOWN_SECONDS = 0.01
# Every job costs something, even one with empty inputs.
_OVERHEAD_BYTES = 16
_WEIGHT_OF_LATEST = 0.5


def predict(job: Job) -> float:
    rate = job.target.seconds_per_byte
    return _UNKNOWN_SECONDS if rate is None else rate * (job.size + _OVERHEAD_BYTES)


def learn(target: Target, size: int, jobs: int, seconds: float) -> None:
    latest = seconds / (size + jobs * _OVERHEAD_BYTES)
    known = target.seconds_per_byte
    target.seconds_per_byte = latest if known is None else known + _WEIGHT_OF_LATEST * (latest - known)
