"""A model, an op and an error, with the SDK. Start the server with `make serve`.

python examples/quickstart.py [URL]
"""

import sys

import tensorpier

with tensorpier.Client(*sys.argv[1:]) as pier:
    answer = pier.infer("colours", {"rgb": [[250, 150, 20], [10, 20, 200]]})
    print([name.decode() for name in answer["name"]])

    values, indices = pier.run_op("topk", [[0.1, 0.9, 0.3, 0.7]], {"k": 2})
    print(indices)

    try:
        pier.infer("colours", {"rgb": [250, 150, 20]})
    except tensorpier.OdlaError as error:
        print(error.status.name, error)
