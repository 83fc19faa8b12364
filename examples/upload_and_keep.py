"""Upload a model, and search a table that is sent only once. Start the server with `make serve`.

python examples/upload_and_keep.py [URL]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import tensorpier

ROWS, WIDTH = 8192, 128


def build_similarity_model():
    inputs = [
        helper.make_tensor_value_info("table", TensorProto.FLOAT, ["rows", WIDTH]),
        helper.make_tensor_value_info("query", TensorProto.FLOAT, [WIDTH]),
    ]
    outputs = [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["rows"])]
    nodes = [helper.make_node("MatMul", ["table", "query"], ["scores"])]
    graph = helper.make_graph(nodes, "similarity", inputs, outputs)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


random = np.random.default_rng(0)
table = random.standard_normal((ROWS, WIDTH), np.float32)

with tensorpier.Client(*sys.argv[1:]) as pier:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "similarity.onnx")
        onnx.save(build_similarity_model(), path)
        model = pier.upload(path)

    with pier.put(table) as resident:
        for row in (7, 42, 999):
            query = table[row] + random.standard_normal(WIDTH, np.float32) / 2
            # The scores stay on the server, and go once the op has read them.
            scores = pier.infer(model, {"table": resident, "query": query}, keep="not_kept")["scores"]
            _, nearest = pier.run_op("topk", [scores], {"k": 1})
            print(f"a noisy copy of row {row} is nearest to row {nearest[0]}")

        (used,) = pier.usage()
        print(f"the server holds {used['memory_bytes'] / 2**20:.0f} MiB for us, and the models {used['uploads']}")

    pier.unload(model)
