"""Seeded inputs at the sizes that real models use: an op's name gives a function that returns (params, inputs)."""

from benchmarks.bmcpu.workloads import detection, indexing, numeric, proposals

WORKLOADS = detection.WORKLOADS | proposals.WORKLOADS | indexing.WORKLOADS | numeric.WORKLOADS
