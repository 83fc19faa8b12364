"""The same model through an unmodified Triton client. Start the server with `make serve`.

pip install 'tritonclient[grpc]'
python examples/with_tritonclient.py [HOST:PORT]
"""

import sys

import numpy as np
import tritonclient.grpc as triton

rgb = triton.InferInput("rgb", [1, 3], "FP32")
rgb.set_data_from_numpy(np.array([[250, 150, 20]], np.float32))
with triton.InferenceServerClient(sys.argv[1] if len(sys.argv) > 1 else "localhost:8001") as client:
    print(client.infer("colours", [rgb]).as_numpy("name")[0].decode())
