"""The workloads on torch and onnxruntime.

Each module has `PEERS`: an op's name gives a function of (params, inputs) that sets the peers up, and returns each
one's name with a call that does the same job as the op.
"""

from benchmarks.bmcpu.peers import indexing, nms, numeric, regions, sampling

PEERS = nms.PEERS | regions.PEERS | sampling.PEERS | indexing.PEERS | numeric.PEERS
